about: A memory limit below the usage is allocated but not applied, with an error, until the usage falls.
objects:
- {kind: Pod, spec: {containers: [{resources: {requests: {memory: 16Mi}, limits: {memory: 96Mi}}}]}}
steps:
- ready: p
- exec: head -c 41943040 /dev/zero >/dev/shm/large
- {patch: {spec: {containers: [{name: main, resources: {requests: {memory: 20Mi}, limits: {memory: 32Mi}}}]}}, subresource: resize}
- wait:
    .status.conditions[?(@.type=="PodResizeInProgress")].reason: Error
    .status.conditions[?(@.type=="PodResizeInProgress")].message: '~cannot decrease memory limits: .*attempting to set container "main" memory limit \(33554432\) below current usage'
    .status.containerStatuses[0].allocatedResources.memory: 20Mi
    .status.containerStatuses[0].resources.limits.memory: 96Mi
- exec: rm /dev/shm/large
- wait:
    .status.conditions[?(@.type=="PodResizeInProgress")].status: ""
    .status.containerStatuses[0].resources.limits.memory: 32Mi
    .status.containerStatuses[0].restartCount: 0

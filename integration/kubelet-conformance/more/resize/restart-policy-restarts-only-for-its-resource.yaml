about: A container whose resizePolicy asks for it restarts when that resource changes, and is resized in place for the other.
objects:
- kind: Pod
  spec:
    containers:
    - resources: {requests: {cpu: 10m, memory: 16Mi}, limits: {cpu: 200m, memory: 64Mi}}
      resizePolicy: [{resourceName: cpu, restartPolicy: NotRequired}, {resourceName: memory, restartPolicy: RestartContainer}]
    - {name: other, resources: {requests: {cpu: 10m}}}
steps:
- ready: p
- {patch: {spec: {containers: [{name: main, resources: {limits: {cpu: 300m}}}]}}, subresource: resize}
- wait: {".status.containerStatuses[0].resources.limits.cpu": 300m, ".status.containerStatuses[0].restartCount": 0}
- {patch: {spec: {containers: [{name: main, resources: {limits: {memory: 96Mi}}}]}}, subresource: resize}
- wait:
    .status.containerStatuses[0].resources.limits.memory: 96Mi
    .status.containerStatuses[0].restartCount: 1
    .status.containerStatuses[0].ready: "true"
    .status.containerStatuses[1].restartCount: 0
    .status.conditions[?(@.type=="PodResizeInProgress")].status: ""
- {event: Killing, match: Container main resize requires restart}
- {event: ResizeCompleted, match: '^Normal .*Pod resize completed: \{"containers":\[\{"name":"main","resources":\{"limits":\{"cpu":"300m"'}
- {exec: "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes 2>/dev/null; true", in: p -c main, is: "100663296"}

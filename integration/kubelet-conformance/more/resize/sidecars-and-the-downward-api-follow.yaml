about: A sidecar grows while the main container shrinks, a first limit can be added, and a downward API volume follows.
objects:
- kind: Pod
  spec:
    initContainers:
    - {name: side, restartPolicy: Always, resources: {requests: {cpu: 10m}, limits: {cpu: 100m}}}
    containers:
    - resources: {requests: {cpu: 30m}, limits: {cpu: 300m}}
      volumeMounts: [{name: v, mountPath: /v}]
    volumes:
    - {name: v, downwardAPI: {items: [{path: cpu, resourceFieldRef: {containerName: main, resource: limits.cpu, divisor: 1m}}]}}
steps:
- ready: p
- patch:
    spec:
      initContainers: [{name: side, resources: {requests: {cpu: 40m}, limits: {cpu: 500m}}}]
      containers: [{name: main, resources: {requests: {cpu: 20m, memory: 16Mi}, limits: {cpu: 100m, memory: 64Mi}}}]
  subresource: resize
- wait:
    .status.initContainerStatuses[0].resources.limits.cpu: 500m
    .status.initContainerStatuses[0].allocatedResources.cpu: 40m
    .status.initContainerStatuses[0].restartCount: 0
    .status.containerStatuses[0].resources.limits.memory: 64Mi
    .status.containerStatuses[0].restartCount: 0
- {exec: "cd /sys/fs/cgroup; cat cpu.max cpu/cpu.cfs_quota_us 2>/dev/null; true", in: p -c side, match: ^50000\b}
- {exec: "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes 2>/dev/null; true", in: p -c main, is: "67108864"}
- {exec: cat /v/cpu, in: p -c main, is: "100", retry: true}

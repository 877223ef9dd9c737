about: A container that waits to restart gets the new resources at its next start, and the resize then completes.
objects:
- kind: Pod
  spec:
    containers:
    - sh: cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes 2>/dev/null | grep -qx 100663296 && exec sleep 3600
      resources: {requests: {memory: 16Mi}, limits: {memory: 32Mi}}
steps:
- wait: {".status.containerStatuses[0].state.waiting.reason": CrashLoopBackOff}
- {patch: {spec: {containers: [{name: main, resources: {requests: {memory: 80Mi}, limits: {memory: 96Mi}}}]}}, subresource: resize}
- wait:
    .status.containerStatuses[0].ready: "true"
    .status.containerStatuses[0].resources.requests.memory: 80Mi
    .status.conditions[?(@.type=="PodResizeInProgress")].status: ""

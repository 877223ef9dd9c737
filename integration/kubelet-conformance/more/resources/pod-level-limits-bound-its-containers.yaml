about: Pod-level resources set the QoS class, and stand in for a limit that a container lacks.
objects:
- kind: Pod
  spec:
    resources: {requests: {cpu: 100m, memory: 64Mi}, limits: {cpu: 100m, memory: 64Mi}}
    containers:
    - sh: cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null; sleep 3600
steps:
- {logs: p, is: 67108864}
- wait: {.status.qosClass: Guaranteed}

about: The sandbox's process runs as the pod's user, and a group that is named twice is held once.
objects:
- kind: Pod
  spec:
    shareProcessNamespace: true
    securityContext: {runAsUser: 1000, runAsGroup: 2000, fsGroup: 2000, supplementalGroups: [7, 7, 3]}
    containers: [{}]
steps:
- ready: p
- {exec: "stat -c %u:%g /proc/1", is: "1000:2000"}
- {exec: "grep Groups /proc/self/status | xargs", is: "Groups: 3 7 2000"}

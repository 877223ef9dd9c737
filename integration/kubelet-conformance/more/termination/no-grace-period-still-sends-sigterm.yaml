about: With a grace period of 0 a container still gets SIGTERM, and a moment to act on it.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    terminationGracePeriodSeconds: 0
    initContainers: [{name: side, restartPolicy: Always, sh: "trap 'exit 9' TERM; sleep 3600 & wait"}]
    containers: [{sh: sleep 2}]
steps:
- wait:
    .status.phase: Succeeded
    .status.initContainerStatuses[0].state.terminated.exitCode: 9

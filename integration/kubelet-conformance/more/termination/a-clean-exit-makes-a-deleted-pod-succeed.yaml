about: A deleted pod whose container exits 0 at SIGTERM is not restarted under Always, and ends Succeeded with its message.
objects:
- kind: Pod
  metadata: {finalizers: [example.com/keep]}
  spec:
    terminationGracePeriodSeconds: 600
    containers: [{sh: "trap 'printf bye >/dev/termination-log; exit 0' TERM; echo up; while sleep 1; do :; done"}]
steps:
- {logs: p, is: up}
- delete: pod/p
- wait:
    .status.phase: Succeeded
    .status.containerStatuses[0].restartCount: 0
    .status.containerStatuses[0].state.terminated.message: bye
    .metadata.deletionGracePeriodSeconds: 0

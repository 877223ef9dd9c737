about: While a container waits in CrashLoopBackOff, its log and its previous log are both its last run's, with both streams.
objects:
- kind: Pod
  spec:
    containers: [{sh: echo out; sleep 1; echo err >&2; exit 1}]
steps:
- wait:
    .status.containerStatuses[0].state.waiting.reason: CrashLoopBackOff
- {logs: p, is: "out\nerr"}
- {logs: p --previous, is: "out\nerr"}

about: With hostPID a container is not PID 1, and its children die with it.
objects:
- kind: Pod
  spec:
    hostPID: true
    restartPolicy: Never
    containers:
    - {name: a, sh: "sleep 71717 & echo $$$$; sleep 2"}
    - {name: b}
steps:
- {logs: p -c a, match: '\A\d\d+$'}
- wait:
    .status.containerStatuses[0].state.terminated.exitCode: 0
    .status.containerStatuses[1].ready: true
- {exec: ps, in: p -c b, not: sleep 71717, retry: true}

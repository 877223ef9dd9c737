about: A user other than root can write a message at another path; with the fallback, a success keeps its file and a failure its unfinished line.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    containers:
    - {name: a, sh: printf elsewhere >/dev/last-words, terminationMessagePath: /dev/last-words, securityContext: {runAsUser: 10000}}
    - {name: b, sh: printf file >/dev/termination-log; echo log, terminationMessagePolicy: FallbackToLogsOnError}
    - {name: c, sh: printf log; exit 1, terminationMessagePolicy: FallbackToLogsOnError}
    - {name: d, sh: printf log, terminationMessagePolicy: FallbackToLogsOnError}
steps:
- wait:
    .status.containerStatuses[*].state.terminated.exitCode: 0 0 1 0
    .status.containerStatuses[0].state.terminated.message: elsewhere
    .status.containerStatuses[1].state.terminated.message: file
    .status.containerStatuses[2].state.terminated.message: log
    .status.containerStatuses[3].state.terminated.message: ""

about: activeDeadlineSeconds stops containers gracefully, and the pod fails even if they exit 0.
objects:
- kind: Pod
  spec:
    terminationGracePeriodSeconds: 30
    containers:
    - sh: trap 'cat /tmp/hook; exit 0' TERM; echo up; sleep 3600 & wait
      lifecycle: {preStop: {exec: {command: [sh, -c, echo hook >/tmp/hook]}}}
steps:
- {logs: p, is: up}
- patch: {spec: {activeDeadlineSeconds: 1}}
- wait:
    .status.phase: Failed
    .status.reason: DeadlineExceeded
    .status.message: Pod was active on the node longer than the specified deadline
    .status.containerStatuses[0].state.terminated.exitCode: 0
- {logs: p, is: "up\nhook"}

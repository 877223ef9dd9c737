about: A container that cannot start is retried with backoff, with StartError in lastState, and the pod is Running.
objects:
- kind: Pod
  spec:
    containers: [{command: [/no/such/program]}]
steps:
- wait:
    .status.phase: Running
    .status.containerStatuses[0].state.waiting.reason: CrashLoopBackOff
    .status.containerStatuses[0].lastState.terminated.reason: StartError
    .status.containerStatuses[0].lastState.terminated.exitCode: 128

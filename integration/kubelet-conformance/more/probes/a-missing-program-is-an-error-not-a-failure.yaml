about: An exec probe whose program does not exist has no result, so liveness does not kill.
objects:
- kind: Pod
  spec:
    containers:
    - livenessProbe: {exec: {command: [/no/such/program]}, periodSeconds: 2, failureThreshold: 1, timeoutSeconds: 20}
steps:
- {event: Unhealthy, match: Liveness probe errored.*no/such/program}
- wait: {.status.phase: Running}
- hold:
    .status.containerStatuses[0].restartCount: 0
    .status.containerStatuses[0].ready: true
  seconds: 5

about: A container whose postStart hook fails is stopped, through its preStop hook, and started again.
objects:
- kind: Pod
  spec:
    terminationGracePeriodSeconds: 3
    volumes: [{name: v, emptyDir: {}}]
    containers:
    - volumeMounts: [{name: v, mountPath: /v}]
      lifecycle:
        postStart: {exec: {command: [test, -e, /v/stopped]}}
        preStop: {exec: {command: [touch, /v/stopped]}}
steps:
- {event: FailedPostStartHook, match: '^Warning spec.containers\{main\} PostStartHook failed'}
- {event: Killing, match: FailedPostStartHook}
- wait:
    .status.containerStatuses[0].ready: true
    .status.containerStatuses[0].restartCount: 1
    .status.containerStatuses[0].lastState.terminated.exitCode: 137

about: A change of image stops that container alone, which waits with its exit in lastState, and runs again when the change is undone.
objects:
- kind: Pod
  spec:
    containers: [{name: a}, {name: b}]
steps:
- ready: p
- patch: {spec: {containers: [{name: a, image: "localhost:1/absent:1"}]}}
- {event: Killing, match: 'Container a definition changed, will be restarted'}
- wait:
    .status.phase: Running
    .status.containerStatuses[*].ready: false true
    .status.containerStatuses[0].state.waiting.reason: ErrImageNeverPull
    .status.containerStatuses[0].lastState.terminated.exitCode: 137
    .status.containerStatuses[0].restartCount: 0
- patch: {spec: {containers: [{name: a, image: "localhost/busybox:test"}]}}
- wait:
    .status.containerStatuses[*].ready: true true
    .status.containerStatuses[*].restartCount: 1 0

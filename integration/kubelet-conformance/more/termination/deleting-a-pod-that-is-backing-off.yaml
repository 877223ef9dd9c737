about: A pod deleted while its containers wait fails at once; one that has run shows its last exit.
objects:
- kind: Pod
  metadata: {finalizers: [example.com/keep]}
  spec:
    terminationGracePeriodSeconds: 600
    containers: [{name: a, sh: exit 7}, {name: b, image: "localhost:1/absent:1"}]
steps:
- wait:
    .status.containerStatuses[*].state.waiting.reason: CrashLoopBackOff ErrImageNeverPull
- delete: pod/p
- wait:
    .status.phase: Failed
    .status.containerStatuses[*].state.terminated.exitCode: 7 137
    .status.containerStatuses[*].state.terminated.reason: Error ContainerStatusUnknown

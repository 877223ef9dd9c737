about: Deletion stops a running init container, and the main container never starts.
objects:
- kind: Pod
  metadata: {finalizers: [example.com/keep]}
  spec:
    initContainers: [{name: a}, {name: b}]
    containers: [{}]
steps:
- wait:
    .status.initContainerStatuses[0].state.running.startedAt: ~.
- delete: pod/p
- wait:
    .status.phase: Failed
    .metadata.deletionGracePeriodSeconds: 0
    .status.initContainerStatuses[0].state.terminated.exitCode: 137
    .status.initContainerStatuses[1].state.waiting.reason: PodInitializing
    .status.containerStatuses[0].state.waiting.reason: PodInitializing

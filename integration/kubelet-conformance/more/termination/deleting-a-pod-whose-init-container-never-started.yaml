about: A pod deleted before its first init container could start is Failed; that container is shown as lost, and the others as waiting.
objects:
- kind: Pod
  metadata: {finalizers: [example.com/keep]}
  spec:
    initContainers: [{name: a, image: "localhost:1/absent:1"}]
    containers: [{}]
steps:
- wait:
    .status.initContainerStatuses[0].state.waiting.reason: ErrImageNeverPull
- delete: pod/p
- wait:
    .status.phase: Failed
    .metadata.deletionGracePeriodSeconds: 0
    .status.initContainerStatuses[0].state.terminated.reason: ContainerStatusUnknown
    .status.containerStatuses[0].state.waiting.reason: PodInitializing

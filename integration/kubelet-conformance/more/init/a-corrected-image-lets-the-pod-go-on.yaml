about: An init container whose image is absent holds the pod back until the image is corrected.
objects:
- kind: Pod
  spec:
    initContainers: [{name: i, image: "localhost:1/absent:1", sh: exit 0}]
    containers: [{}]
steps:
- wait:
    .status.initContainerStatuses[0].state.waiting.reason: ErrImageNeverPull
    .status.initContainerStatuses[0].state.waiting.message: ~is not present with pull policy of Never
    .status.initContainerStatuses[0].image: localhost:1/absent:1
    .status.containerStatuses[0].state.waiting.reason: PodInitializing
- {event: ErrImageNeverPull, match: ^Warning}
- patch: {spec: {initContainers: [{name: i, image: "localhost/busybox:test"}]}}
- wait:
    .status.phase: Running
    .status.observedGeneration: 2
    .status.initContainerStatuses[0].restartCount: 0

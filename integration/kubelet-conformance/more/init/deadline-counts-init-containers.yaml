about: activeDeadlineSeconds, set later, ends a pod that is still in its init container.
objects:
- kind: Pod
  spec:
    initContainers: [{name: i}]
    containers: [{}]
steps:
- wait:
    .status.initContainerStatuses[0].state.running.startedAt: ~.
    .status.initContainerStatuses[0].started: true
- patch: {spec: {activeDeadlineSeconds: 1}}
- wait:
    .status.phase: Failed
    .status.reason: DeadlineExceeded
    .status.initContainerStatuses[0].state.terminated.exitCode: 137
    .status.containerStatuses[0].state.waiting.reason: PodInitializing
    .status.conditions[?(@.type=="Ready")].reason: PodFailed

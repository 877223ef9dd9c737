about: runAsNonRoot keeps a container whose image runs as root from being created.
objects:
- kind: Pod
  spec:
    securityContext: {runAsNonRoot: true}
    containers: [{}]
steps:
- wait:
    .status.containerStatuses[0].state.waiting.reason: CreateContainerConfigError
    .status.containerStatuses[0].state.waiting.message: '~^container has runAsNonRoot and image will run as root \(pod: "p_<<NS>>\('
    .status.conditions[?(@.type=="PodReadyToStartContainers")].status: "True"
    .status.podIP: ~.

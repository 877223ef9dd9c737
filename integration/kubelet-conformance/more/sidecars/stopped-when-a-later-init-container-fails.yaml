about: Under Never a failed init container fails the pod and stops the sidecar before it.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    initContainers: [{name: side, restartPolicy: Always}, {name: bad, sh: exit 5}]
    containers: [{}]
steps:
- wait:
    .status.phase: Failed
    .status.initContainerStatuses[*].state.terminated.exitCode: 137 5
    .status.containerStatuses[0].state.waiting.reason: PodInitializing

about: Under OnFailure a container that succeeded stays ended while another is retried, and the pod then succeeds.
objects:
- kind: Pod
  spec:
    restartPolicy: OnFailure
    volumes: [{name: v, emptyDir: {}}]
    containers:
    - {name: a, sh: exit 0}
    - {name: b, sh: "[ -e /v/ran ] || { touch /v/ran; exit 2; }", volumeMounts: [{name: v, mountPath: /v}]}
steps:
- wait:
    .status.phase: Succeeded
    .status.containerStatuses[*].restartCount: 0 1
    .status.containerStatuses[*].state.terminated.exitCode: 0 0
    .status.podIP: ~.

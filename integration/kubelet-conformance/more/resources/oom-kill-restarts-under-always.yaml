about: A container killed for memory is restarted, with OOMKilled in lastState.
objects:
- kind: Pod
  spec:
    volumes: [{name: v, emptyDir: {}}]
    containers:
    - sh: "[ -e /v/ran ] && exec sleep 3600; touch /v/ran; sleep 1; exec dd if=/dev/zero of=/dev/null bs=200M count=1"
      resources: {limits: {memory: 32Mi}}
      volumeMounts: [{name: v, mountPath: /v}]
steps:
- wait:
    .status.containerStatuses[0].ready: true
    .status.containerStatuses[0].lastState.terminated.reason: OOMKilled
    .status.containerStatuses[0].lastState.terminated.exitCode: 137

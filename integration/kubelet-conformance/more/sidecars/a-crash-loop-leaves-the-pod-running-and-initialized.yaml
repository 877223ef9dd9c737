about: A sidecar that keeps failing after the pod's start backs off, and makes the pod unready but not uninitialized.
objects:
- kind: Pod
  spec:
    volumes: [{name: v, emptyDir: {}}]
    initContainers:
    - {name: side, restartPolicy: Always, sh: "until [ -e /v/go ]; do sleep 1; done; exit 4", volumeMounts: &v [{name: v, mountPath: /v}]}
    containers: [{sh: sleep 3; touch /v/go; sleep 3600, volumeMounts: *v}]
steps:
- wait:
    .status.phase: Running
    .status.initContainerStatuses[0].state.waiting.reason: CrashLoopBackOff
    .status.containerStatuses[0].ready: true
    .status.conditions[?(@.type=="Initialized")].status: "True"
    .status.conditions[?(@.type=="Ready")].status: "False"

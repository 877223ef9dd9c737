about: An ephemeral container gets variables and the pod's volumes, does not keep the pod running, and is stopped with it.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    volumes: [{name: v, emptyDir: {}}]
    containers:
    - {sh: "until [ -e /v/go ]; do sleep 1; done; cat /v/go", volumeMounts: &v [{name: v, mountPath: /v}]}
steps:
- ready: p
- patch:
    spec:
      ephemeralContainers:
      - {name: debug, sh: echo $A >/v/go; sleep 3600, env: [{name: A, value: visit}], volumeMounts: *v}
  subresource: ephemeralcontainers
- wait:
    .status.phase: Succeeded
    .status.ephemeralContainerStatuses[0].state.terminated.exitCode: 137
    .status.ephemeralContainerStatuses[0].ready: false
- {logs: p -c main, is: visit}

about: A subPathExpr that expands to .. or to an absolute path gives CreateContainerConfigError.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    volumes: [{name: v, emptyDir: {}}]
    containers:
    - {name: a, env: [{name: DIR, value: ..}], volumeMounts: &v [{name: v, mountPath: /v, subPathExpr: $(DIR)}]}
    - {name: b, env: [{name: DIR, value: /tmp}], volumeMounts: *v}
steps:
- wait:
    .status.containerStatuses[*].state.waiting.reason: CreateContainerConfigError CreateContainerConfigError
- delete: pod/p
- gone: pod/p

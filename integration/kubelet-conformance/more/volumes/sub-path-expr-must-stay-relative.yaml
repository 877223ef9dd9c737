about: A subPathExpr that expands to an absolute path, or to one with .. in it, is a configuration error that says so.
objects:
- kind: Pod
  spec:
    volumes: [{name: v, emptyDir: {}}]
    containers:
    - {name: a, env: [{name: P, value: /x}], volumeMounts: &m [{name: v, mountPath: /v, subPathExpr: $(P)}]}
    - {name: b, env: [{name: P, value: x/../y}], volumeMounts: *m}
    - {name: c, env: [{name: P, value: ./x..y//z/}], volumeMounts: *m}
steps:
- wait:
    ".status.containerStatuses[0].state.waiting.message": "~error SubPath `.+` must not be an absolute path"
    ".status.containerStatuses[1].state.waiting.message": "~unable to provision SubPath `.+`: must not contain '..'"
    ".status.containerStatuses[2].ready": true

about: A subPathExpr that lacks its annotation holds the container back until it is added; writes then land there, and a later change moves nothing.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    volumes: [{name: v, emptyDir: {}}]
    containers:
    - env:
      - {name: LEAF, value: leaf}
      - {name: DIR, valueFrom: {fieldRef: {fieldPath: "metadata.annotations['dir']"}}}
      volumeMounts: [{name: v, mountPath: /part, subPathExpr: $(DIR)/$(LEAF)}, {name: v, mountPath: /all}]
steps:
- wait: {.status.phase: Pending, ".status.containerStatuses[0].state.waiting.reason": CreateContainerConfigError}
- patch: {metadata: {annotations: {dir: first}}}
- ready: p
- {exec: echo a >/all/first/leaf/f; cat /part/f, is: a}
- patch: {metadata: {annotations: {dir: second}}}
- {hold: {".status.containerStatuses[0].ready": true}, seconds: 2}
- {exec: cat /part/f; ls /all, is: "a\nfirst"}
- delete: pod/p
- gone: pod/p

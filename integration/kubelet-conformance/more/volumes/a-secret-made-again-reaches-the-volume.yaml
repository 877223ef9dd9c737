about: A container whose Secret was deleted and made again restarts with the new content.
objects:
- {kind: Secret, metadata: {name: s}, stringData: {k: old}}
- kind: Pod
  spec:
    volumes: [{name: v, secret: {secretName: s}}]
    containers:
    - sh: cat /v/k; echo; until [ -e /tmp/go ]; do sleep 1; done; sleep 1
      volumeMounts: [{name: v, mountPath: /v}]
steps:
- {logs: p, is: old}
- delete: secret/s
- apply: {kind: Secret, metadata: {name: s}, stringData: {k: new}}
- patch: {metadata: {annotations: {resync: one}}}
- {exec: cat /v/k, is: new, retry: true, timeout: 240}
- exec: touch /tmp/go
- {logs: p, is: new}

about: A restarted container sees the present value of a ConfigMap key, a label and a subPath file.
objects:
- {kind: ConfigMap, metadata: {name: c}, data: {k: old}}
- kind: Pod
  metadata: {labels: {a: old}}
  spec:
    volumes: [{name: v, configMap: {name: c}}]
    containers:
    - sh: echo $KEY $LABEL `cat /single`; until [ -e /tmp/go ]; do sleep 1; done; sleep 1
      env:
      - {name: KEY, valueFrom: {configMapKeyRef: {name: c, key: k}}}
      - {name: LABEL, valueFrom: {fieldRef: {fieldPath: "metadata.labels['a']"}}}
      volumeMounts: [{name: v, mountPath: /v}, {name: v, mountPath: /single, subPath: k}]
steps:
- {logs: p, is: old old old}
- {patch: {data: {k: new}}, of: configmap/c}
- patch: {metadata: {labels: {a: new}}}
- {exec: cat /v/k, is: new, retry: true, timeout: 240}
- exec: touch /tmp/go
- {logs: p, is: new new new}

about: The annotations that a container reads include the two that the kubelet adds, though the API object lacks them.
objects:
- kind: Pod
  spec:
    volumes: [{name: v, downwardAPI: {items: [{path: all, fieldRef: {fieldPath: metadata.annotations}}]}}]
    containers:
    - env: [{name: SOURCE, valueFrom: {fieldRef: {fieldPath: "metadata.annotations['kubernetes.io/config.source']"}}}]
      volumeMounts: [{name: v, mountPath: /v}]
steps:
- ready: p
- {exec: 'echo $SOURCE; cat /v/all', match: ['^api$', '^kubernetes.io/config.seen="\d{4}-\S+"$', '^kubernetes.io/config.source="api"$']}

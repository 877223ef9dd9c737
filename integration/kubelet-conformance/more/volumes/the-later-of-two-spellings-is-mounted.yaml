about: Of two mounts at one path, the container sees the later.
objects:
- {kind: ConfigMap, data: {k: v}}
- kind: Pod
  spec:
    volumes: [{name: a, emptyDir: {}}, {name: b, configMap: {name: p}}]
    containers: [{volumeMounts: [{name: a, mountPath: /data}, {name: b, mountPath: data/./}]}]
steps:
- ready: p
- {exec: cat /data/k, is: v}

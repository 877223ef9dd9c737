about: IfPossible runs on any runtime and its status tells the truth; Enabled runs only where mounts below become read-only.
objects:
- kind: Pod
  spec:
    volumes: [{name: dev, hostPath: {path: /dev}}]
    containers:
    - name: a
      volumeMounts: [{name: dev, mountPath: /host, readOnly: true, recursiveReadOnly: IfPossible}]
    - name: b
      volumeMounts: [{name: dev, mountPath: /host, readOnly: true, recursiveReadOnly: Enabled}]
steps:
- wait: {".status.containerStatuses[0].ready": true, ".status.containerStatuses[1].state": "~running|not supported by the runtime"}
- {kubectl: "get pod p -o jsonpath={.status.containerStatuses[0].volumeMounts[0].recursiveReadOnly}", match: "^(En|Dis)abled$", save: MODE}
- {exec: "grep -q ' /host/pts [^ ]* rw' /proc/mounts && echo Disabled || echo Enabled", in: p -c a, is: <<MODE>>}

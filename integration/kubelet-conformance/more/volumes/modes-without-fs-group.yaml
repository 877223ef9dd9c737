about: Volume roots are open to all, sticky if they are in memory, and binaryData becomes a file.
objects:
- {kind: ConfigMap, metadata: {name: c}, binaryData: {k: /wA=}}
- kind: Pod
  spec:
    volumes:
    - {name: disk, emptyDir: {}}
    - {name: memory, emptyDir: {medium: Memory}}
    - {name: map, configMap: {name: c}}
    containers:
    - volumeMounts: [{name: disk, mountPath: /disk}, {name: memory, mountPath: /dev/shm}, {name: map, mountPath: relative}]
steps:
- ready: p
- {exec: stat -L -c %a /disk /dev/shm /relative /relative/k /var/run/secrets/*/*/token, is: "777\n1777\n777\n644\n644"}
- {exec: xxd -p /relative/k, is: ff00}

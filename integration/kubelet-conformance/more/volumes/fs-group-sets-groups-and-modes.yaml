about: fsGroup owns each volume, makes new files inherit it, and makes written files readable by it.
objects:
- {kind: Secret, metadata: {name: s}, stringData: {k: x}}
- kind: Pod
  spec:
    securityContext: {runAsUser: 1000, fsGroup: 2000}
    volumes:
    - {name: disk, emptyDir: {}}
    - {name: memory, emptyDir: {medium: Memory}}
    - {name: secret, secret: {secretName: s, defaultMode: 0400, items: [{key: k, path: dir/k}]}}
    containers:
    - volumeMounts:
      - {name: disk, mountPath: /disk}
      - {name: disk, mountPath: /part, subPath: a/b}
      - {name: memory, mountPath: /memory}
      - {name: secret, mountPath: /secret}
steps:
- ready: p
- {exec: id -G, is: 0 2000}
- exec: touch /disk/f; stat -L -c '%a %u %g' /disk /disk/f /part /memory /secret /secret/dir /secret/dir/k /var/run/secrets/*/*/token
  is: "2777 0 2000\n644 1000 2000\n2777 0 2000\n3777 0 2000\n3777 0 2000\n2755 0 2000\n440 0 2000\n640 1000 2000"
- {exec: stat -c %g /secret/dir /secret/..data, is: "2000\n2000"}

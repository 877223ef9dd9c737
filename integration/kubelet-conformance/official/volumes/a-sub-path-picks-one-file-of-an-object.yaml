about: A subPath mounts one file of a ConfigMap, Secret, downward API or projected volume, also over a file that the image has.
objects:
- {kind: ConfigMap, data: {k: map}}
- {kind: Secret, stringData: {k: secret}}
- kind: Pod
  spec:
    restartPolicy: Never
    volumes:
    - {name: map, configMap: {name: p}}
    - {name: secret, secret: {secretName: p}}
    - {name: downward, downwardAPI: {items: [{path: dir/name, fieldRef: {fieldPath: metadata.name}}]}}
    - {name: projected, projected: {sources: [{configMap: {name: p, items: [{key: k, path: dir/k}]}}]}}
    containers:
    - sh: for i in 1 2; do grep -h . /map /secret /downward /projected /etc/resolv.conf; sleep 2; done
      volumeMounts:
      - {name: map, mountPath: /map, subPath: k}
      - {name: secret, mountPath: /secret, subPath: k}
      - {name: downward, mountPath: /downward, subPath: dir/name}
      - {name: projected, mountPath: /projected, subPath: dir/k}
      - {name: map, mountPath: /etc/resolv.conf, subPath: k}
steps:
- wait: {.status.phase: Succeeded}
- {logs: p, match: '\A(map\nsecret\np\nmap\nmap\n){2}\Z'}
- delete: pod/p
- gone: pod/p

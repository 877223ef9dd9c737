about: A ConfigMap or a Secret, alone or projected, gives the same files in several volumes, under a key's name or a mapped path, with the mode asked for.
objects:
- {kind: ConfigMap, data: {k: map}, binaryData: {bytes: 3q2+7w==}}
- {kind: Secret, stringData: {k: secret}}
- kind: Pod
  spec:
    volumes:
    - {name: map, configMap: {name: p}}
    - {name: map-mode, configMap: {name: p, defaultMode: 0400}}
    - {name: map-items, configMap: &items {name: p, items: &paths [{key: k, path: a/b/k}, {key: k, path: a/private, mode: 0400}]}}
    - {name: secret, secret: {secretName: p}}
    - {name: secret-mode, secret: {secretName: p, defaultMode: 0400}}
    - {name: secret-items, secret: {secretName: p, items: *paths}}
    - {name: projected-map, projected: {sources: [{configMap: {name: p}}]}}
    - {name: projected-map-mode, projected: {defaultMode: 0400, sources: [{configMap: {name: p}}]}}
    - {name: projected-map-items, projected: {sources: [{configMap: *items}]}}
    - {name: projected-secret, projected: {sources: [{secret: {name: p}}]}}
    - {name: projected-secret-mode, projected: {defaultMode: 0400, sources: [{secret: {name: p}}]}}
    - {name: projected-secret-items, projected: {sources: [{secret: *items}]}}
    containers:
    - name: root
      volumeMounts: &mounts
      - {name: map, mountPath: /v/map}
      - {name: map-mode, mountPath: /v/map-mode}
      - {name: map-items, mountPath: /v/map-items}
      - {name: secret, mountPath: /v/secret}
      - {name: secret-mode, mountPath: /v/secret-mode}
      - {name: secret-items, mountPath: /v/secret-items}
      - {name: projected-map, mountPath: /v/projected-map}
      - {name: projected-map-mode, mountPath: /v/projected-map-mode}
      - {name: projected-map-items, mountPath: /v/projected-map-items}
      - {name: projected-secret, mountPath: /v/projected-secret}
      - {name: projected-secret-mode, mountPath: /v/projected-secret-mode}
      - {name: projected-secret-items, mountPath: /v/projected-secret-items}
    - {name: user, securityContext: {runAsUser: 1000}, volumeMounts: *mounts}
steps:
- ready: p
- exec: &show |
    for v in map projected-map secret projected-secret; do
      echo `for f in $v/k $v-mode/k $v-items/a/b/k $v-items/a/private; do stat -L -c %a /v/$f; cat /v/$f || printf denied; echo; done`
    done
  in: p -c root
  match: '\A(644 map 400 map 644 map 400 map\n){2}(644 secret 400 secret 644 secret 400 secret\n){2}\Z'
- exec: *show
  in: p -c user
  match: '\A(644 map 400 denied 644 map 400 denied\n){2}(644 secret 400 denied 644 secret 400 denied\n){2}\Z'
- {exec: xxd -p /v/map/bytes, in: p -c root, is: deadbeef}

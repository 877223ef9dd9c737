about: Of two projected sources with one key the later wins, a missing key as a subPath is a directory, and a relative mountPath starts at the root.
objects:
- {kind: ConfigMap, metadata: {name: a}, data: {k: first, .hidden: h, empty: ""}}
- {kind: ConfigMap, metadata: {name: b}, data: {k: second}}
- kind: Pod
  spec:
    volumes: [{name: v, projected: {sources: [{configMap: {name: a}}, {configMap: {name: b}}, {}]}}, {name: w, configMap: {name: a, defaultMode: 0}}]
    containers:
    - volumeMounts: [{name: v, mountPath: rel/v}, {name: w, mountPath: /absent, subPath: absent}, {name: w, mountPath: /k, subPath: ..data/k}]
steps:
- ready: p
- {exec: 'cat /rel/v/k /rel/v/.hidden /rel/v/empty /k; echo; stat -c "%F %a" /absent /k', match: ['^secondhfirst$', '^directory', '^regular file 0$']}

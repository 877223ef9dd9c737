about: With no change to the pod, volumes follow an optional ConfigMap or Secret, alone or projected, that is made, changed or deleted.
objects:
- {kind: ConfigMap, metadata: {name: changed}, data: {k: old}}
- {kind: ConfigMap, metadata: {name: deleted}, data: {k: old}}
- {kind: Secret, metadata: {name: changed}, stringData: {k: old}}
- {kind: Secret, metadata: {name: deleted}, stringData: {k: old}}
- kind: Pod
  spec:
    volumes:
    - {name: a1, configMap: &made {name: made, optional: true}}
    - {name: a2, secret: {secretName: made, optional: true}}
    - {name: a3, projected: {sources: [{configMap: *made}]}}
    - {name: a4, projected: {sources: [{secret: *made}]}}
    - {name: b1, configMap: &changed {name: changed, optional: true}}
    - {name: b2, secret: {secretName: changed, optional: true}}
    - {name: b3, projected: {sources: [{configMap: *changed}]}}
    - {name: b4, projected: {sources: [{secret: *changed}]}}
    - {name: b5, projected: {sources: [{configMap: {name: changed}}]}}
    - {name: c1, configMap: &deleted {name: deleted, optional: true}}
    - {name: c2, secret: {secretName: deleted, optional: true}}
    - {name: c3, projected: {sources: [{configMap: *deleted}]}}
    - {name: c4, projected: {sources: [{secret: *deleted}]}}
    containers:
    - volumeMounts: [
        {name: a1, mountPath: /v/a1}, {name: a2, mountPath: /v/a2}, {name: a3, mountPath: /v/a3}, {name: a4, mountPath: /v/a4},
        {name: b1, mountPath: /v/b1}, {name: b2, mountPath: /v/b2}, {name: b3, mountPath: /v/b3}, {name: b4, mountPath: /v/b4},
        {name: b5, mountPath: /v/b5},
        {name: c1, mountPath: /v/c1}, {name: c2, mountPath: /v/c2}, {name: c3, mountPath: /v/c3}, {name: c4, mountPath: /v/c4}]
steps:
- ready: p
- exec: &show echo `for v in /v/*; do cat $v/k || printf none; echo; done`
  is: none none none none old old old old old old old old old
- apply: {kind: ConfigMap, metadata: {name: made}, data: {k: new}}
- apply: {kind: Secret, metadata: {name: made}, stringData: {k: new}}
- {patch: {data: {k: new}}, of: configmap/changed}
- {patch: {stringData: {k: new}}, of: secret/changed}
- delete: configmap/deleted secret/deleted
- {exec: *show, is: new new new new new new new new new none none none none, retry: true, timeout: 240}

about: A NoExecute taint stays on its Node, and each pod there is stopped once its own toleration has run out.
objects:
- {kind: Pod, spec: {tolerations: [{key: <<NS>>, operator: Exists, effect: NoExecute, tolerationSeconds: 1}], containers: [{}]}}
steps:
- ready: p
- {kubectl: "get pod p -o jsonpath={.spec.nodeName}", match: ., save: NODE}
- apply:
    kind: Pod
    metadata: {name: patient}
    spec:
      nodeSelector: {kubernetes.io/hostname: <<NODE>>}
      tolerations: [{key: <<NS>>, operator: Exists, effect: NoExecute, tolerationSeconds: 20}]
      containers: [{}]
- ready: patient
- kubectl: taint node <<NODE>> <<NS>>=out:NoExecute
- wait: {.metadata.deletionTimestamp: "", .status.phase: Running}
  of: pod/patient
  timeout: 0
- gone: pod/p
- gone: pod/patient
- {wait: {".spec.taints[*].key": ~<<NS>>}, of: node/<<NODE>>}
cleanup: [taint nodes --all <<NS>>-]

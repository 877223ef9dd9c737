about: A pod goes on running past its toleration if the NoExecute taint is removed in time.
objects:
- {kind: Pod, spec: {tolerations: [{key: <<NS>>, operator: Exists, effect: NoExecute, tolerationSeconds: 15}], containers: [{}]}}
steps:
- ready: p
- {kubectl: "get pod p -o jsonpath={.spec.nodeName}", match: ., save: NODE}
- kubectl: taint node <<NODE>> <<NS>>=out:NoExecute
- {hold: {".spec.taints[*].key": ~<<NS>>}, of: node/<<NODE>>, seconds: 2}
- kubectl: taint node <<NODE>> <<NS>>-
- hold:
    .metadata.deletionTimestamp: ""
    .status.containerStatuses[0].ready: true
    .status.containerStatuses[0].restartCount: 0
  seconds: 18
cleanup: [taint nodes --all <<NS>>-]

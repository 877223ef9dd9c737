about: A DaemonSet's pod starts when a node gets the label that it selects, stops when the label changes, and starts again under a new selector.
objects:
- kind: DaemonSet
  spec:
    selector: {matchLabels: {app: d}}
    template: {metadata: {labels: {app: d}}, spec: {nodeSelector: {<<NS>>: blue}, containers: [{}]}}
steps:
- {wait: {.status.observedGeneration: 1, .status.desiredNumberScheduled: 0}, of: daemonset/p}
- {kubectl: "get nodes -o jsonpath={.items[-1].metadata.name}", save: NODE}
- kubectl: label node <<NODE>> <<NS>>=blue
- &there {wait: {".items[*].spec.nodeName": <<NODE>>, ".items[*].status.containerStatuses[0].ready": true}, of: pods}
- kubectl: label node <<NODE>> <<NS>>=green --overwrite
- gone: pods
- {patch: {spec: {template: {spec: {nodeSelector: {<<NS>>: green}}}}}, of: daemonset/p}
- *there
cleanup: [label nodes --all <<NS>>-]

about: A pod whose selector matches no Node is reported as unschedulable, and runs on the Node that is given the label.
objects:
- {kind: Pod, spec: {nodeSelector: {kubernetes.io/<<NS>>: "42"}, containers: [{}]}}
steps:
- {event: FailedScheduling, match: ^Warning}
- wait:
    .spec.nodeName: ""
    .status.conditions[?(@.type=="PodScheduled")].status: "False"
    .status.conditions[?(@.type=="PodScheduled")].reason: Unschedulable
- delete: pod/p
- {kubectl: "get nodes -o jsonpath={.items[-1].metadata.name}", save: NODE}
- kubectl: label node <<NODE>> kubernetes.io/<<NS>>=42
- apply: {kind: Pod, metadata: {name: q}, spec: {nodeSelector: {kubernetes.io/<<NS>>: "42"}, containers: [{}]}}
- wait:
    .spec.nodeName: <<NODE>>
    .status.phase: Running
    .status.conditions[?(@.type=="PodScheduled")].status: "True"
  of: pod/q
cleanup: [label nodes --all kubernetes.io/<<NS>>-]

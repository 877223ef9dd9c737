about: Every node takes a pod that wants 70% of its allocatable CPU, and then none takes one that wants half.
objects:
- {kind: Pod, spec: {containers: [{}]}}
steps:
- ready: p
- {kubectl: "get nodes -o jsonpath={.items[0].status.allocatable.cpu}", save: CPU}
- {exec: "echo <<CPU>> | sed 's/[0-9]$/&000/; s/m//'", save: ALL}
- {exec: "echo $((<<ALL>> * 7 / 10))m", save: MOST}
- {exec: "echo $((<<ALL>> / 2))m", save: HALF}
- apply:
    kind: DaemonSet
    spec:
      selector: {matchLabels: {app: filler}}
      template: {metadata: {labels: {app: filler}}, spec: {containers: [{resources: {limits: {cpu: <<MOST>>}}}]}}
- kubectl: rollout status daemonset/p
- apply: {kind: Pod, metadata: {name: extra}, spec: {containers: [{resources: {limits: {cpu: <<HALF>>}}}]}}
- {event: FailedScheduling, of: pod/extra, match: ^Warning}
- wait:
    .spec.nodeName: ""
    .status.conditions[?(@.type=="PodScheduled")].status: "False"
    .status.conditions[?(@.type=="PodScheduled")].reason: Unschedulable
  of: pod/extra
- delete: daemonset/p
- ready: extra

about: A DaemonSet's update replaces every pod; one whose image is missing stalls, and undoing it restarts none of the old pods.
objects:
- kind: DaemonSet
  spec: {selector: {matchLabels: {app: d}}, template: {metadata: {labels: {app: d}}, spec: {containers: [{}]}}}
steps:
- kubectl: rollout status daemonset/p
- kubectl: set env daemonset/p VERSION=2
- kubectl: rollout status daemonset/p
- {wait: {".items[*].metadata.labels.pod-template-generation": "~^2( 2)*$"}, of: pods}
- {exec: echo $VERSION, in: daemonset/p, is: 2}
- {kubectl: "get pods -o jsonpath={.items[*].status.containerStatuses[0].containerID}", save: IDS}
# With a surge an old pod is left even on a single node.
- patch:
    spec:
      updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
      template: {spec: {containers: [{name: main, image: "localhost:1/absent:1"}]}}
  of: daemonset/p
- {wait: {".items[*].status.containerStatuses[0].state.waiting.reason": ErrImageNeverPull}, of: pods}
- kubectl: rollout undo daemonset/p
- wait:
    .items[*].metadata.labels.pod-template-generation: ~^2( 2)*$
    .items[*].status.containerStatuses[0].containerID: <<IDS>>
  of: pods

about: While an update's pods cannot start, scaling grows both ReplicaSets in proportion, and a further update replaces both.
objects:
- kind: Deployment
  spec:
    minReadySeconds: 1
    strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
    selector: {matchLabels: {app: d}}
    template: {metadata: {labels: {app: d, version: a}}, spec: {containers: [{}]}}
steps:
- kubectl: rollout status deployment/p
- patch: {spec: {template: {metadata: {labels: {version: b}}, spec: {containers: [{name: main, image: "localhost:1/absent:1"}]}}}}
  of: deployment/p
- {wait: {".items[*].status.containerStatuses[0].state.waiting.reason": ErrImageNeverPull}, of: pods}
- kubectl: scale deployment/p --replicas=3
- wait: {".items[*].spec.replicas": 2 2, ".items[*].status.availableReplicas": 2}
  of: replicasets
- patch:
    spec:
      replicas: 2
      template: {metadata: {labels: {version: c}}, spec: {containers: [{name: main, image: "localhost/busybox:test"}]}}
  of: deployment/p
- {wait: {".items[*].metadata.labels.version": c c, ".items[*].status.containerStatuses[0].ready": true true}, of: pods}

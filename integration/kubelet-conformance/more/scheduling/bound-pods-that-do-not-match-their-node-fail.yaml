about: Pods that name a node, but ask for another label, another system or too much memory or disk, fail with the kubelet's reason, message and event.
objects:
- {kind: Pod, spec: {containers: [{}]}}
steps:
- ready: p
- {kubectl: "get pod p -o jsonpath={.spec.nodeName}", match: ., save: NODE}
- apply: {kind: Pod, metadata: {name: selector}, spec: {nodeName: <<NODE>>, nodeSelector: {<<NS>>: here}, containers: [{}]}}
- apply: {kind: Pod, metadata: {name: windows}, spec: {nodeName: <<NODE>>, os: {name: windows}, containers: [{}]}}
- apply: {kind: Pod, metadata: {name: label, labels: {kubernetes.io/os: windows}}, spec: {nodeName: <<NODE>>, containers: [{}]}}
- apply: {kind: Pod, metadata: {name: memory}, spec: {nodeName: <<NODE>>, containers: [{resources: {requests: {memory: 1Pi}}}]}}
- apply: {kind: Pod, metadata: {name: disk}, spec: {nodeName: <<NODE>>, containers: [{resources: {requests: {ephemeral-storage: 1Pi}}}]}}
- apply: {kind: Pod, metadata: {name: pages}, spec: {nodeName: <<NODE>>, containers: [{resources: {limits: {memory: 16Mi, hugepages-2Mi: 1Ti}}}]}}
- wait:
    .status.phase: Failed
    .status.reason: NodeAffinity
    .status.message: "Pod was rejected: Predicate NodeAffinity failed: node(s) didn't match Pod's node affinity/selector"
    .status.qosClass: BestEffort
    .status.startTime: ~.
    .status.conditions: ""
  of: pod/selector
- {event: NodeAffinity, of: pod/selector, match: "^Warning +Predicate NodeAffinity failed"}
- {wait: {.status.reason: PodOSNotSupported, .status.message: "Pod was rejected: Failed to admit pod as the OS field doesn't match node OS"}, of: pod/windows}
- {wait: {.status.reason: PodOSSelectorNodeLabelDoesNotMatch}, of: pod/label}
- {wait: {.status.reason: OutOfmemory, .status.message: '~enough resource: memory, requested: 1125899906842624, used: \d+, capacity: \d+$'}, of: pod/memory}
- {wait: {.status.reason: OutOfephemeral-storage}, of: pod/disk}
- {wait: {.status.reason: OutOfhugepages-2Mi}, of: pod/pages}
- delete: pod selector
- gone: pod/selector

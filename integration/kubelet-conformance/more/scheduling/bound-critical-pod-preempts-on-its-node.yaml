about: For a critical pod that names its node, the kubelet fails the smallest pod that makes room, and rejects one for which no pod would.
objects:
- {kind: Pod, spec: {containers: [{}]}}
steps:
- ready: p
- {kubectl: "get pod p -o jsonpath={.spec.nodeName}", match: ., save: NODE}
- {patch: {status: {capacity: {example.com/<<NS>>: 3}}}, of: node/<<NODE>>, subresource: status}
- {wait: {.status.allocatable: '~<<NS>>":"3"'}, of: node/<<NODE>>}
- apply: {kind: Pod, metadata: {name: one}, spec: {containers: [{resources: {limits: {example.com/<<NS>>: 1}}}]}}
- apply: {kind: Pod, metadata: {name: two}, spec: {containers: &two [{resources: {limits: {example.com/<<NS>>: 2}}}]}}
- ready: [one, two]
- apply: {kind: Pod, metadata: {name: huge}, spec: {nodeName: <<NODE>>, priorityClassName: system-node-critical, containers: [{resources: {limits: {example.com/<<NS>>: 4}}}]}}
- {wait: {.status.phase: Failed, .status.reason: UnexpectedAdmissionError, .status.message: '~no set of running pods found to reclaim resources: \[\(res: example.com/<<NS>>, q: 1\), \]$'}, of: pod/huge}
- apply: {kind: Pod, metadata: {name: critical}, spec: {nodeName: <<NODE>>, priorityClassName: system-node-critical, containers: *two}}
- ready: critical
- wait:
    .status.phase: Failed
    .status.reason: Preempting
    .status.message: Preempted in order to admit critical pod
    .status.conditions[?(@.type=="DisruptionTarget")].reason: TerminationByKubelet
    .status.conditions[?(@.type=="DisruptionTarget")].message: Pod was preempted by Kubelet to accommodate a critical pod.
    .metadata.deletionTimestamp: ""
  of: pod/two
- {event: Preempting, of: pod/two, match: ^Warning}
- ready: one
- {patch: {status: {capacity: {example.com/<<NS>>: null}}}, of: node/<<NODE>>, subresource: status}

about: Deleting a namespace stops its pods, keeps its other objects until the last pod has gone, and then ends.
objects:
- {kind: ConfigMap}
- {kind: Pod, metadata: {finalizers: [example.com/keep]}, spec: {containers: [{}]}}
- {kind: Pod, metadata: {name: q}, spec: {containers: [{}]}}
steps:
- ready: [p, q]
- delete: namespace/<<NS>>
- gone: pod/q
- wait: {.status.phase: Failed, .metadata.deletionTimestamp: ~.}
- {hold: {.metadata.deletionTimestamp: ""}, of: configmap/p, seconds: 2}
- patch: {metadata: {finalizers: null}}
- gone: namespace/<<NS>>

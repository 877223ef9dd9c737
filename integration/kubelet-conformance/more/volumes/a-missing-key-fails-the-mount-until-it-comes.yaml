about: An item whose key is missing fails the mount, by name, until the key is added; deleting the object later keeps the files.
objects:
- {kind: ConfigMap, metadata: {name: c}, data: {other: x}}
- kind: Pod
  spec:
    volumes: [{name: v, configMap: {name: c, items: [{key: k, path: f}]}}]
    containers: [{volumeMounts: [{name: v, mountPath: /v}]}]
steps:
- {event: FailedMount, match: 'volume "v" : configmap references non-existent config key: k'}
- wait:
    .status.conditions[?(@.type=="PodReadyToStartContainers")].status: "False"
    .status.containerStatuses[0].state.waiting.reason: ContainerCreating
- {patch: {data: {k: here}}, of: configmap/c}
- ready: p
- delete: configmap/c
- patch: {metadata: {annotations: {resync: one}}}
- {event: FailedMount, match: 'configmap "c" not found'}
- {exec: cat /v/f, is: here}

about: A pod with an inline volume of a CSI driver that no node has can be changed and deleted, and never runs.
objects:
- kind: Pod
  spec:
    volumes: [{name: v, csi: {driver: absent.example.com, fsType: ext4, readOnly: true}}]
    containers: [{volumeMounts: [{name: v, mountPath: /v}]}]
steps:
- wait:
    .status.conditions[?(@.type=="PodScheduled")].status: ~.
- patch: {metadata: {annotations: {changed: "yes"}}}
- hold:
    .metadata.annotations.changed: "yes"
    .status.containerStatuses[*].state.running: ""
  seconds: 3
- delete: pod/p
- gone: pod/p

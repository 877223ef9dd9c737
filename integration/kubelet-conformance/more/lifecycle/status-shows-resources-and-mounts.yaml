about: A running container's status repeats its resources and its mounts.
objects:
- kind: Pod
  spec:
    automountServiceAccountToken: false
    volumes: [{name: v, emptyDir: {}}]
    containers:
    - resources: {requests: {cpu: 20m, memory: 16Mi}, limits: {cpu: 500m, memory: 64Mi}}
      volumeMounts: [{name: v, mountPath: /a, readOnly: true}, {name: v, mountPath: /b}]
steps:
- wait:
    .status.containerStatuses[0].ready: true
    .status.containerStatuses[0].allocatedResources.cpu: 20m
    .status.containerStatuses[0].resources.requests.memory: 16Mi
    .status.containerStatuses[0].resources.limits.cpu: 500m
    .status.containerStatuses[0].volumeMounts[*].mountPath: /a /b
    .status.containerStatuses[0].volumeMounts[*].recursiveReadOnly: Disabled
    .status.conditions[?(@.type=="Ready")].observedGeneration: 1

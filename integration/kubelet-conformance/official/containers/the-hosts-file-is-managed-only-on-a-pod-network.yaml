about: A container on the pod network gets the managed hosts file unless it mounts the node's; one on the host network gets the node's entries.
objects:
- kind: Pod
  spec:
    volumes: [{name: v, hostPath: {path: /etc/hosts, type: FileOrCreate}}]
    containers:
    - {name: managed}
    - {name: mounted, volumeMounts: [{name: v, mountPath: /etc/hosts, readOnly: true}, {name: v, mountPath: /original, readOnly: true}]}
- {kind: Pod, metadata: {name: host}, spec: {hostNetwork: true, containers: [{}]}}
steps:
- ready: [p, host]
- {exec: cat /etc/hosts, in: p -c managed, match: &managed '\A# Kubernetes-managed hosts file\.'}
- {exec: cmp /etc/hosts /original && cat /etc/hosts, in: p -c mounted, match: localhost, not: *managed}
- {exec: cat /etc/hosts, in: host, match: localhost, not: *managed}

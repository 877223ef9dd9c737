about: With the Parallel policy a StatefulSet grows and shrinks though none of its pods is ready.
objects:
- kind: StatefulSet
  spec:
    podManagementPolicy: Parallel
    selector: {matchLabels: {app: s}}
    template: {metadata: {labels: {app: s}}, spec: {containers: [{readinessProbe: {tcpSocket: {port: 80}}}]}}
steps:
- {wait: {".items[*].status.phase": Running}, of: pods}
- kubectl: scale statefulset/p --replicas=3
- wait: {".items[*].status.phase": Running Running Running, ".items[*].status.containerStatuses[0].ready": false false false}
  of: pods
- kubectl: scale statefulset/p --replicas=0
- gone: pods

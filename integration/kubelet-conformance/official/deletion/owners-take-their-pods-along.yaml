about: Deleting an owner removes its pods, whether they run yet or not, and a foreground deletion ends only after theirs.
objects:
- kind: ReplicationController
  metadata: {name: background}
  spec: {replicas: 2, template: {metadata: {labels: {app: background}}, spec: &abrupt {terminationGracePeriodSeconds: 0, containers: [{}]}}}
- kind: Deployment
  spec: {selector: {matchLabels: {app: d}}, template: {metadata: {labels: {app: d}}, spec: *abrupt}}
- kind: ReplicationController
  metadata: {name: foreground}
  spec: {replicas: 2, template: {metadata: {labels: {app: foreground}}, spec: {containers: [{}]}}}
steps:
- {wait: {.status.replicas: 2}, of: rc/background}
- delete: rc/background
- kubectl: rollout status deployment/p
- delete: deployment/p
- {wait: {.status.readyReplicas: 2}, of: rc/foreground}
- delete: rc/foreground --cascade=foreground
- gone: rc/foreground
- {kubectl: get pods -l app=foreground -o name, is: ""}
- gone: pods,replicasets

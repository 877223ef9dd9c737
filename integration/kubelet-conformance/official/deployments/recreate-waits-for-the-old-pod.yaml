about: Under Recreate no new pod is made while the old one's container is still stopping.
objects:
- kind: Deployment
  spec:
    strategy: {type: Recreate}
    selector: {matchLabels: {app: d}}
    template:
      metadata: {labels: {app: d, version: old}}
      spec: {terminationGracePeriodSeconds: 120, containers: [{sh: "until [ -e /tmp/go ]; do sleep 1; done; sleep 1"}]}
steps:
- kubectl: rollout status deployment/p
- {kubectl: get pods -o name, save: OLD}
- {patch: {spec: {template: {metadata: {labels: {version: new}}, spec: {terminationGracePeriodSeconds: 1}}}}, of: deployment/p}
- {wait: {.metadata.deletionTimestamp: ~.}, of: <<OLD>>}
- {hold: {".items[*].metadata.labels.version": old, ".items[*].status.phase": Running}, of: pods, seconds: 4}
- {exec: touch /tmp/go, in: <<OLD>>}
- {wait: {".items[*].metadata.labels.version": new, ".items[*].status.containerStatuses[0].ready": true}, of: pods}

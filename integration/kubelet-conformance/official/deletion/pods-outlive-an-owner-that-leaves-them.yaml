about: A pod runs on untouched when its owner is deleted with the orphan policy, or when it has a second owner.
objects:
- {kind: ConfigMap}
- kind: ReplicationController
  metadata: {name: orphaning}
  spec: {template: {metadata: {labels: {app: orphan}}, spec: {containers: [{}]}}}
- kind: Deployment
  spec: {selector: {matchLabels: {app: d}}, template: {metadata: {labels: {app: d}}, spec: {containers: [{}]}}}
- kind: ReplicationController
  metadata: {name: sharing}
  spec: {template: {metadata: {labels: {app: shared}}, spec: {containers: [{}]}}}
steps:
- {wait: {".items[*].status.containerStatuses[0].ready": true true true}, of: pods}
- {kubectl: "get pods -o jsonpath={.items[*].status.containerStatuses[0].containerID}", save: IDS}
- {kubectl: "get configmap p -o jsonpath={.metadata.uid}", save: UID}
- {kubectl: get pods -l app=shared -o name, save: SHARED}
- {patch: {metadata: {ownerReferences: [{apiVersion: v1, kind: ConfigMap, name: p, uid: <<UID>>}]}}, of: <<SHARED>>}
- delete: rc/orphaning deployment/p --cascade=orphan
- delete: rc/sharing --cascade=foreground
- gone: rc,deployments
- hold:
    .items[*].metadata.ownerReferences[*].kind: ReplicaSet ConfigMap
    .items[*].metadata.deletionTimestamp: ""
    .items[*].status.containerStatuses[0].containerID: <<IDS>>
    .items[*].status.containerStatuses[0].ready: true true true
  of: pods
  seconds: 5

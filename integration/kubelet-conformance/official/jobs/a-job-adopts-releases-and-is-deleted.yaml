about: A Job takes back a running pod that lost its owner, lets go of one that lost its labels, and takes its pods along when deleted.
objects:
- {kind: Job, spec: {template: {spec: {restartPolicy: Never, containers: [{}]}}}}
steps:
- {wait: {.status.ready: 1}, of: job/p}
- {kubectl: get pods -o name, save: POD}
- {patch: {metadata: {ownerReferences: null}}, of: <<POD>>}
- {wait: {".metadata.ownerReferences[0].kind": Job}, of: <<POD>>}
- {patch: {metadata: {labels: null}}, of: <<POD>>}
- {wait: {.metadata.ownerReferences: "", .status.phase: Running}, of: <<POD>>}
- {wait: {".items[*].status.containerStatuses[0].ready": true}, of: pods -l job-name}
- delete: job/p
- gone: pods -l job-name

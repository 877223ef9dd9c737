about: A ReplicaSet adopts a running pod, scales to replicas that each answer, and replaces one that loses its label without stopping it.
objects:
- {kind: Pod, metadata: {labels: &app {app: r}}, spec: &web {containers: [{sh: hostname >/tmp/index.html; httpd -f -p 80 -h /tmp}]}}
steps:
- ready: p
- apply: {kind: ReplicaSet, spec: {selector: {matchLabels: *app}, template: {metadata: {labels: *app}, spec: *web}}}
- wait: {".metadata.ownerReferences[0].kind": ReplicaSet}
- kubectl: scale replicaset/p --replicas=2
- {wait: {.status.readyReplicas: 2}, of: replicaset/p}
- {kubectl: "get pods -o jsonpath={.items[1].metadata.name}", save: SECOND}
- request: [GET /api/v1/namespaces/<<NS>>/pods/p/proxy/, GET /api/v1/namespaces/<<NS>>/pods/<<SECOND>>/proxy/]
  is: "200 p\n200 <<SECOND>>"
- kubectl: label pod p app-
- {wait: {".items[*].status.containerStatuses[0].ready": true true true}, of: pods}
- kubectl: delete --raw /apis/apps/v1/namespaces/<<NS>>/replicasets
- gone: pods -l app
- wait: {.metadata.ownerReferences: "", ".status.containerStatuses[0].ready": true, ".status.containerStatuses[0].restartCount": 0}

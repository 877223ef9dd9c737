about: A ReplicationController adopts a running pod, scales up to replicas that each answer, releases one, and scales down.
objects:
- {kind: Pod, metadata: {labels: &app {app: r}}, spec: &web {containers: [{sh: hostname >/tmp/index.html; httpd -f -p 80 -h /tmp}]}}
steps:
- ready: p
- apply: {kind: ReplicationController, spec: {template: {metadata: {labels: *app}, spec: *web}}}
- wait: {".metadata.ownerReferences[0].kind": ReplicationController}
- kubectl: scale rc/p --replicas=2
- {wait: {.status.readyReplicas: 2}, of: rc/p}
- {kubectl: "get pods -o jsonpath={.items[1].metadata.name}", save: SECOND}
- request: [GET /api/v1/namespaces/<<NS>>/pods/p/proxy/, GET /api/v1/namespaces/<<NS>>/pods/<<SECOND>>/proxy/]
  is: "200 p\n200 <<SECOND>>"
- kubectl: label pod p app-
- {wait: {".items[*].status.containerStatuses[0].ready": true true true}, of: pods}
- kubectl: scale rc/p --replicas=1
- {wait: {".items[*].status.phase": Running}, of: pods -l app}
- delete: rc/p --grace-period=0 --force
- gone: pods -l app
- wait: {.metadata.ownerReferences: "", ".status.containerStatuses[0].ready": true, ".status.containerStatuses[0].restartCount": 0}

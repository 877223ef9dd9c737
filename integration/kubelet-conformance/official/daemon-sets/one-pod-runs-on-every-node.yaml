about: A DaemonSet has a ready pod on each node, also after one is deleted or is marked Failed by a client, and takes them along.
objects:
- kind: DaemonSet
  spec: {selector: {matchLabels: {app: d}}, template: {metadata: {labels: {app: d}}, spec: {containers: [{}]}}}
steps:
- {kubectl: "get nodes -o jsonpath={.items[*].metadata.name}", save: NODES}
- &everywhere
  of: pods --sort-by=.spec.nodeName
  wait:
    .items[*].spec.nodeName: <<NODES>>
    .items[*].status.phase: ~^Running( Running)*$
    .items[*].status.conditions[?(@.type=="Ready")].status: ~^True( True)*$
- kubectl: rollout status daemonset/p
- {wait: {".items[*].revision": 1}, of: controllerrevisions}
- &choose {kubectl: "get pods -o jsonpath={.items[0].metadata.name}", save: POD}
- delete: pod/<<POD>>
- gone: pod/<<POD>>
- *everywhere
- *choose
- {patch: {status: {phase: Failed}}, of: pod/<<POD>>, subresource: status}
- gone: pod/<<POD>>
- *everywhere
- kubectl: delete --raw /apis/apps/v1/namespaces/<<NS>>/daemonsets
- gone: pods

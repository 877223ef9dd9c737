about: A running replica shows in describe for itself, its controller and its Node; expose gives it Services, and patch an annotation.
objects:
- kind: ReplicationController
  spec: {template: {metadata: {labels: {app: r}}, spec: {containers: [{ports: [{containerPort: 6379}]}]}}}
steps:
- {wait: {.status.readyReplicas: 1}, of: rc/p}
- {kubectl: "get pods -o jsonpath={.items[0].metadata.name}", save: POD}
- {kubectl: "get pod <<POD>> -o jsonpath={.status.podIP}", match: ., save: IP}
- {kubectl: "get pod <<POD>> -o jsonpath={.spec.nodeName}", save: NODE}
- kubectl: describe pod <<POD>>
  match: ['^Node: +<<NODE>>/\S', '^Status: +Running', '^IP: +<<IP>>$', 'State: +Running', '^QoS Class: +BestEffort']
- {kubectl: describe rc p, match: '^Pods Status: +1 Running / 0 Waiting / 0 Succeeded / 0 Failed'}
- kubectl: describe node <<NODE>>
  match:
  - '^Conditions:\n +Type +Status +LastHeartbeatTime'
  - '^ +Ready +True'
  - '^Addresses:\n(.*\n)* +InternalIP: +\S'
  - '^Capacity:'
  - '^ +Kernel Version: +\S'
  - '^ +OS Image: +\S'
  - '^ +Container Runtime Version: +\S'
  - '^ +Kubelet Version: +\S'
  - '^ +<<NS>> +<<POD>> '
- kubectl: expose rc p --name=first --port=1234 --target-port=6379
- kubectl: expose service first --name=second --port=2345 --target-port=6379
- {wait: {".items[*].endpoints[*].addresses[0]": <<IP>> <<IP>>, ".items[*].ports[*].port": 6379 6379}, of: endpointslices}
- {patch: {metadata: {annotations: {x: "y"}}}, of: pod/<<POD>>}
- {hold: {.metadata.annotations.x: "y", ".status.containerStatuses[0].ready": true}, of: pod/<<POD>>, seconds: 2}

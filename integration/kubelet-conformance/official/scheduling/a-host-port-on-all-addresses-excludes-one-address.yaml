about: A host port that is held on every address keeps the scheduler from placing it on one address, but not from placing it for UDP.
objects:
- {kind: Pod, spec: {containers: [{ports: [{containerPort: 80, hostPort: 54481}]}]}}
steps:
- ready: p
- {kubectl: "get pod p -o jsonpath={.spec.nodeName}", match: ., save: NODE}
- {kubectl: "get pod p -o jsonpath={.status.hostIP}", save: HOST}
- apply:
    kind: Pod
    metadata: {name: tcp}
    spec: {nodeSelector: &here {kubernetes.io/hostname: <<NODE>>}, containers: [{ports: [{containerPort: 80, hostPort: 54481, hostIP: <<HOST>>}]}]}
- apply:
    kind: Pod
    metadata: {name: udp}
    spec: {nodeSelector: *here, containers: [{ports: [{containerPort: 80, hostPort: 54481, hostIP: <<HOST>>, protocol: UDP}]}]}
- ready: udp
- {event: FailedScheduling, of: pod/tcp}
- {wait: {.spec.nodeName: "", .status.phase: Pending}, of: pod/tcp}
- delete: pod/p
- ready: tcp

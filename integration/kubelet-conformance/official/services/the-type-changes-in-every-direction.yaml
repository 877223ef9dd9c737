about: A Service goes from ExternalName to ClusterIP and to NodePort and back, and is reached each time by its name, address or every node.
objects:
- {kind: Service, metadata: {name: target}, spec: {selector: &app {app: a}, ports: &ports [{port: 80}]}}
- {kind: Service, metadata: {name: s}, spec: {type: ExternalName, externalName: &target target.<<NS>>.svc.cluster.local, selector: *app}}
- {kind: Pod, metadata: {labels: *app}, spec: {containers: [{sh: echo <<NS>> >/tmp/index.html; httpd -f -p 80 -h /tmp}]}}
- {kind: Pod, metadata: {name: client}, spec: {containers: [{}]}}
steps:
- ready: [p, client]
- {kubectl: "get service target -o jsonpath={.spec.clusterIP}", save: TARGET}
- {kubectl: "get nodes -o 'jsonpath={.items[*].status.addresses[?(@.type==\"InternalIP\")].address}'", match: ., save: NODES}
- {patch: {spec: {type: ClusterIP, externalName: null, ports: *ports}}, of: service/s}
- &address {kubectl: "get service s -o jsonpath={.spec.clusterIP}", match: ., save: IP}
- &reached {exec: "for host in s <<IP>>; do timeout 5 wget -qO- http://$host/; done", in: client, is: "<<NS>>\n<<NS>>", retry: true}
- &external {patch: {spec: {type: ExternalName, externalName: *target}}, of: service/s}
- &alias {exec: nslookup -type=a s.<<NS>>.svc.cluster.local, in: client, match: '^Address: <<TARGET>>$', retry: true}
- {patch: {spec: {type: NodePort, externalName: null}}, of: service/s}
- *address
- *reached
- {kubectl: "get service s -o jsonpath={.spec.ports[0].nodePort}", save: PORT}
- exec: for node in <<NODES>>; do timeout 5 wget -qO- http://$node:<<PORT>>/ || echo failed; done
  in: client
  match: '\A(<<NS>>\n)+\Z'
  retry: true
- *external
- *alias

about: A Service with no selector leads each port to the address and port that its own EndpointSlice gives, on one pod or on two.
objects:
- {kind: Service, spec: {ports: [{name: a, port: 80}, {name: b, port: 81}, {name: c, port: 82}]}}
- {kind: Pod, spec: &web {containers: [{sh: "for port in 8080 8081; do nc -ll -p $port -e echo `hostname` $port & done; wait"}]}}
- {kind: Pod, metadata: {name: q}, spec: *web}
steps:
- ready: [p, q]
- {kubectl: "get pod p -o jsonpath={.status.podIP}", save: P}
- {kubectl: "get pod q -o jsonpath={.status.podIP}", save: Q}
- apply: &slice
    apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: a, labels: &service {kubernetes.io/service-name: p}}
    addressType: IPv4
    ports: [{name: a, port: 8080}]
    endpoints: [{addresses: [<<P>>]}]
- apply: {<<: *slice, metadata: {name: b, labels: *service}, ports: [{name: b, port: 8081}]}
- apply: {<<: *slice, metadata: {name: c, labels: *service}, ports: [{name: c, port: 8080}], endpoints: [{addresses: [<<Q>>]}]}
- {exec: "for port in 80 81 82; do timeout 5 nc p $port </dev/null; done", in: q, is: "p 8080\np 8081\nq 8080", retry: true}

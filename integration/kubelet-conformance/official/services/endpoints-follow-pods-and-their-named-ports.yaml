about: Each port of a Service leads to the pods that name it, from when a pod runs until it is deleted, and a new Service finds them soon.
objects:
- {kind: Service, spec: &service {selector: &app {app: a}, ports: [{name: a, port: 80, targetPort: a}, {name: b, port: 81, targetPort: b}]}}
- {kind: Pod, metadata: {name: client}, spec: {containers: [{}]}}
- kind: Pod
  metadata: {labels: *app}
  spec: {containers: [{sh: hostname >/tmp/index.html; httpd -f -p 100 -h /tmp, ports: [{name: a, containerPort: 100}]}]}
steps:
- ready: [client, p]
- {kubectl: "get pod p -o jsonpath={.status.podIP}", save: P}
- {wait: {".items[*].endpoints[*].addresses[0]": <<P>>, ".items[*].ports[*].port": 100}, of: endpointslices}
- apply:
    kind: Pod
    metadata: {name: q, labels: *app}
    spec: {containers: [{sh: hostname >/tmp/index.html; httpd -f -p 101 -h /tmp, ports: [{name: b, containerPort: 101}]}]}
- {exec: "for port in 80 81; do timeout 5 wget -qO- http://p:$port/; done", in: client, is: "p\nq", retry: true}
- {kubectl: "get pod q -o jsonpath={.status.podIP}", save: Q}
- delete: pod/p
- {wait: {".items[*].endpoints[*].addresses[0]": <<Q>>}, of: endpointslices}
- {wait: {".subsets[*].addresses[*].ip": <<Q>>, ".subsets[*].ports[*].port": 101}, of: endpoints/p}
- apply: {kind: Service, metadata: {name: late}, spec: *service}
- {wait: {".subsets[*].addresses[*].ip": <<Q>>}, of: endpoints/late, timeout: 20}
- delete: pod/q
- {wait: {".items[*].endpoints[*].addresses[0]": ""}, of: endpointslices}

about: With ClientIP affinity one pod answers all of a client's requests, to the cluster address or a NodePort; without it both do.
objects:
- {kind: Service, spec: {type: NodePort, sessionAffinity: ClientIP, selector: &app {app: a}, ports: [{port: 80}]}}
- {kind: Pod, metadata: {labels: *app}, spec: &web {containers: [{sh: nc -ll -p 80 -e hostname}]}}
- {kind: Pod, metadata: {name: q, labels: *app}, spec: *web}
- {kind: Pod, metadata: {name: client}, spec: {containers: [{}]}}
steps:
- ready: [p, q, client]
- {wait: {".items[*].endpoints[*].conditions.ready": true true}, of: endpointslices}
- {kubectl: "get service p -o jsonpath={.spec.clusterIP}", save: IP}
- {kubectl: "get service p -o jsonpath={.spec.ports[0].nodePort}", save: PORT}
- {kubectl: "get nodes -o 'jsonpath={.items[-1].status.addresses[?(@.type==\"InternalIP\")].address}'", match: ., save: NODE}
- &sticky
  exec: &ask |
    for target in '<<IP>> 80' '<<NODE>> <<PORT>>'; do
      echo `for i in $(seq 16); do timeout 2 nc $target </dev/null || echo failed; done | sort -u`
    done
  in: client
  match: '\A[pq]\n[pq]\n\Z'
  retry: true
- {patch: {spec: {sessionAffinity: None}}, of: service/p}
- {exec: *ask, in: client, is: "p q\np q", retry: true}
- {patch: {spec: {sessionAffinity: ClientIP}}, of: service/p}
- *sticky

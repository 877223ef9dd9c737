about: A pod resolves the API server, a plain and a headless Service with their SRV and PTR records, and its own name, in full or in part.
objects:
- {kind: Service, metadata: {name: plain}, spec: {selector: &app {app: a}, ports: &ports [{name: http, port: 80}]}}
- {kind: Service, metadata: {name: sub}, spec: {clusterIP: None, selector: *app, ports: *ports}}
- kind: Pod
  metadata: {labels: *app}
  spec: {hostname: host, subdomain: sub, containers: [{sh: echo here >/tmp/index.html; httpd -f -p 80 -h /tmp}]}
steps:
- ready: p
- {kubectl: "get pod p -o jsonpath={.status.podIP}", save: IP}
- {kubectl: "get service plain -o jsonpath={.spec.clusterIP}", save: PLAIN}
- {kubectl: "get service kubernetes -n default -o jsonpath={.spec.clusterIP}", save: API}
- {exec: hostname -i; hostname -f, is: "<<IP>>\nhost.sub.<<NS>>.svc.cluster.local"}
- {exec: nslookup -type=a kubernetes.default.svc.cluster.local, match: '^Address: <<API>>$', retry: true}
- exec: for name in plain sub host.sub; do nslookup -type=a $name.<<NS>>.svc.cluster.local | grep ^Address | tail -n 1; done
  is: "Address: <<PLAIN>>\nAddress: <<IP>>\nAddress: <<IP>>"
  retry: true
- exec: for name in plain sub; do nslookup -type=srv _http._tcp.$name.<<NS>>.svc.cluster.local; done
  match: [' 80 plain.<<NS>>.svc.cluster.local', ' 80 host.sub.<<NS>>.svc.cluster.local']
  retry: true
- {exec: nslookup <<PLAIN>>, match: name = plain.<<NS>>.svc.cluster.local, retry: true}
- exec: for name in plain plain.<<NS>> plain.<<NS>>.svc sub sub.<<NS>> sub.<<NS>>.svc; do timeout 5 wget -qO- http://$name/; done
  match: '\A(here\n){6}\Z'
  retry: true

about: A Service forwards TCP and UDP on one port number, and then only the protocol that it still lists.
objects:
- {kind: Service, spec: {selector: {app: a}, ports: [&tcp {name: tcp, port: 80}, &udp {name: udp, port: 80, protocol: UDP}]}}
- kind: Pod
  metadata: {labels: {app: a}}
  # Busybox has no UDP server, so port 90 tells how many datagrams have arrived for closed ports.
  spec: {containers: [{sh: "nc -ll -p 80 -e echo tcp & nc -ll -p 90 -e awk '/^Udp: [0-9]/ {print $3}' /proc/net/snmp"}]}
- {kind: Pod, metadata: {name: client}, spec: {containers: [{}]}}
steps:
- ready: [p, client]
- {kubectl: "get pod p -o jsonpath={.status.podIP}", save: POD}
- {kubectl: "get service p -o jsonpath={.spec.clusterIP}", save: IP}
- exec: &try |
    timeout 2 nc <<IP>> 80 </dev/null
    before=`nc <<POD>> 90 </dev/null`
    timeout 1 nslookup any. <<IP>>:80 >/dev/null
    if [ `nc <<POD>> 90 </dev/null` -gt $before ]; then echo udp; fi
  in: client
  is: "tcp\nudp"
  retry: true
- {patch: {spec: {ports: [{$patch: replace}, *tcp]}}, of: service/p}
- {exec: *try, in: client, is: tcp, retry: true}
- {patch: {spec: {ports: [{$patch: replace}, *udp]}}, of: service/p}
- {exec: *try, in: client, is: udp, retry: true}

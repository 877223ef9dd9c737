about: A pod, and a process on a node's own network, reach a pod on each node over TCP and UDP.
objects:
- kind: DaemonSet
  spec:
    selector: {matchLabels: {app: a}}
    template:
      metadata: {labels: {app: a}}
      # Busybox has no UDP server, so port 90 tells how many datagrams have arrived for closed ports.
      spec: {containers: [{sh: "nc -ll -p 80 -e hostname & nc -ll -p 90 -e awk '/^Udp: [0-9]/ {print $3}' /proc/net/snmp"}]}
- {kind: Pod, spec: {containers: [{}]}}
- {kind: Pod, metadata: {name: node}, spec: {hostNetwork: true, containers: [{}]}}
steps:
- kubectl: rollout status daemonset/p
- ready: [p, node]
- {kubectl: "get pods -l app -o jsonpath={.items[*].status.podIP}", match: ., save: IPS}
- {kubectl: "get pods -l app -o jsonpath={.items[*].metadata.name}", save: NAMES}
- &reach
  exec: |
    echo `for ip in <<IPS>>; do
      before=$(timeout 5 nc $ip 90 </dev/null)
      timeout 1 nslookup any. $ip:81 >/dev/null
      [ $(timeout 5 nc $ip 90 </dev/null) -gt $before ] && timeout 5 nc $ip 80 </dev/null
    done`
  is: <<NAMES>>
  retry: true
- {<<: *reach, in: node}

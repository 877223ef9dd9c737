about: A pod on the host's network has the node's address, a marked copy of its hosts file, and no cluster search path.
objects:
- kind: Pod
  spec:
    hostNetwork: true
    containers:
    - sh: echo $IP; head -n 1 /etc/hosts; cat /etc/resolv.conf; sleep 3600
      env: [{name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
steps:
- ready: p
- {kubectl: "get pod p -o jsonpath={.status.hostIP}", match: ., save: HOST}
- wait: {.status.podIP: <<HOST>>}
- {logs: p, match: '\A<<HOST>>\n# Kubernetes-managed hosts file \(host network\)\.$', not: <<NS>>}

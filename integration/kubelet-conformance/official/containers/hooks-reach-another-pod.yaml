about: postStart and preStop hooks, by exec or by httpGet with a host, reach a server in another pod, each at its time.
objects:
- kind: Pod
  spec:
    containers:
    - sh: cd /tmp; touch exec-start exec-stop http-start http-stop; httpd -f -vv -p 8080
      readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 2, timeoutSeconds: 20}
steps:
- ready: p
- {kubectl: "get pod p -o jsonpath={.status.podIP}", save: IP}
- apply:
    kind: Pod
    metadata: {name: hooked}
    spec:
      terminationGracePeriodSeconds: 30
      containers:
      - name: exec
        sh: &run trap exit TERM; sleep 3600 & wait
        lifecycle:
          postStart: {exec: {command: [wget, -qO-, "http://<<IP>>:8080/exec-start"]}}
          preStop: {exec: {command: [wget, -qO-, "http://<<IP>>:8080/exec-stop"]}}
      - name: http
        sh: *run
        lifecycle:
          postStart: {httpGet: {host: <<IP>>, port: 8080, path: /http-start}}
          preStop: {httpGet: {host: <<IP>>, port: 8080, path: /http-stop}}
- ready: hooked
- {logs: p, match: ["url:/exec-start", "url:/http-start"], not: stop}
- delete: pod/hooked
- gone: pod/hooked
- {logs: p, match: ["url:/exec-stop", "url:/http-stop"]}

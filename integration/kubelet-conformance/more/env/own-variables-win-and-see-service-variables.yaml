about: The last of two variables of a name wins, and variables replace those of the image and of Services, which they can refer to.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    securityContext: {runAsUser: 1234}
    containers:
    - command: [/bin/env]
      args: ["ARGUMENT=$(KUBERNETES_SERVICE_PORT)"]
      env:
      - {name: REFERS, value: "$(KUBERNETES_PORT_443_TCP_PROTO)"}
      - {name: KUBERNETES_SERVICE_HOST, value: mine}
      - {name: PATH, value: /only}
      - {name: HOSTNAME, value: other}
steps:
- logs: p
  match: [^REFERS=tcp$, ^ARGUMENT=443$, ^KUBERNETES_SERVICE_HOST=mine$, ^PATH=/only$, ^HOSTNAME=other$, ^HOME=/$]
  not: [^HOSTNAME=p$, ^KUBERNETES_SERVICE_HOST=\d]

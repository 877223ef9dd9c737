about: A pod that is deleted by force still has its preStop hook run and gets SIGTERM.
objects:
- kind: Pod
  spec:
    terminationGracePeriodSeconds: 20
    volumes: &volumes [{name: v, hostPath: {path: /tmp/kubelet-conformance/<<NS>>, type: DirectoryOrCreate}}]
    containers:
    - sh: trap 'echo term >>/v/order; exit' TERM; echo up; sleep 3600 & wait
      lifecycle: {preStop: {exec: {command: [sh, -c, echo hook >>/v/order]}}}
      volumeMounts: &v [{name: v, mountPath: /v}]
steps:
- {logs: p, is: up}
- {kubectl: "get pod p -o jsonpath={.spec.nodeName}", save: NODE}
- apply: {kind: Pod, metadata: {name: q}, spec: {nodeName: <<NODE>>, volumes: *volumes, containers: [{volumeMounts: *v}]}}
- ready: q
- delete: pod/p --force --grace-period=0
- {exec: cat /v/order, in: q, is: "hook\nterm", retry: true}
- {exec: rm /v/order, in: q}

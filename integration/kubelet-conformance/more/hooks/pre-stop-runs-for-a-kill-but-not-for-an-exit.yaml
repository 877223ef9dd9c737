about: preStop runs when a liveness probe kills the container, and not when the container exits by itself.
objects:
- kind: Pod
  spec:
    terminationGracePeriodSeconds: 3
    volumes: [{name: v, emptyDir: {}}]
    containers:
    - name: exits
      sh: "[ -e /v/ran ] && sleep 3600; touch /v/ran"
      volumeMounts: &v [{name: v, mountPath: /v}]
      lifecycle: {preStop: {exec: {command: [touch, /v/exits]}}}
    - name: killed
      volumeMounts: *v
      livenessProbe: {exec: {command: [test, -e, /v/killed]}, periodSeconds: 2, failureThreshold: 1, timeoutSeconds: 20}
      lifecycle: {preStop: {exec: {command: [touch, /v/killed]}}}
steps:
- wait:
    .status.containerStatuses[*].restartCount: 1 1
    .status.containerStatuses[*].ready: true true
- {exec: ls /v, in: p -c exits, is: "killed\nran"}

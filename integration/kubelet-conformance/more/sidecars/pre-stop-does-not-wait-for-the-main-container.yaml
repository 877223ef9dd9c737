about: A sidecar's preStop hook runs at once on deletion, although its SIGTERM waits for the main container.
objects:
- kind: Pod
  spec:
    terminationGracePeriodSeconds: 600
    volumes: [{name: v, emptyDir: {}}]
    initContainers:
    - name: side
      restartPolicy: Always
      sh: trap exit TERM; while sleep 1; do :; done
      lifecycle: {preStop: {exec: {command: [touch, /v/hook]}}}
      volumeMounts: &v [{name: v, mountPath: /v}]
    containers: [{sh: "until [ -e /v/hook ]; do sleep 1; done", volumeMounts: *v}]
steps:
- ready: p
- delete: pod/p
- gone: pod/p

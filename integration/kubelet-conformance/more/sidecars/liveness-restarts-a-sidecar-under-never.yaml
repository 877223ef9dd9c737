about: A sidecar that fails its liveness probe is restarted under Never, and its hooks run.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    volumes: [{name: v, emptyDir: {}}]
    initContainers:
    - name: side
      restartPolicy: Always
      livenessProbe: {exec: {command: [test, "!", -e, /tmp/bad]}, periodSeconds: 2, failureThreshold: 1, timeoutSeconds: 20}
      lifecycle: {postStart: {exec: {command: [sh, -c, echo start >>/v/order]}}}
      volumeMounts: &v [{name: v, mountPath: /v}]
    containers: [{volumeMounts: *v}]
steps:
- ready: p
- {exec: touch /tmp/bad, in: p -c side}
- {event: Killing, match: '^Normal spec.initContainers\{side\} Init container side failed liveness probe'}
- {exec: cat /v/order, in: p -c main, is: "start\nstart", retry: true}
- wait:
    .status.initContainerStatuses[0].restartCount: 1
    .status.containerStatuses[0].restartCount: 0

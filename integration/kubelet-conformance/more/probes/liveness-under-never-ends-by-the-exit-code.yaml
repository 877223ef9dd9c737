about: Under Never a container killed for liveness that exits 0 makes the pod succeed.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    terminationGracePeriodSeconds: 30
    containers:
    - sh: trap 'exit 0' TERM; touch /tmp/bad; sleep 3600 & wait
      livenessProbe: {exec: {command: [test, "!", -e, /tmp/bad]}, periodSeconds: 2, failureThreshold: 1, timeoutSeconds: 20}
steps:
- wait: {.status.phase: Succeeded}

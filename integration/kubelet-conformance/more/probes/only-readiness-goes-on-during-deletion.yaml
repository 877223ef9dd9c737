about: A deleted pod stays ready until its readiness probe fails, and its liveness is no longer probed.
objects:
- kind: Pod
  spec:
    terminationGracePeriodSeconds: 100
    containers:
    - sh: trap 'touch /tmp/term' TERM; until [ -e /tmp/end ]; do sleep 1; done; sleep 1
      livenessProbe: {exec: {command: [touch, /tmp/live]}, periodSeconds: 1, timeoutSeconds: 20}
      readinessProbe: {exec: {command: [test, "!", -e, /tmp/bad]}, periodSeconds: 2, failureThreshold: 1, timeoutSeconds: 20}
steps:
- ready: p
- delete: pod/p
- {exec: cat /tmp/term, retry: true}
- hold:
    .status.conditions[?(@.type=="Ready")].status: "True"
  seconds: 2
- exec: rm -f /tmp/live; touch /tmp/bad
- wait:
    .status.conditions[?(@.type=="Ready")].status: "False"
- {exec: sleep 2; ls /tmp; touch /tmp/end, is: "bad\nterm"}
- gone: pod/p

about: A restarted container is not ready until its own probe passes.
objects:
- kind: Pod
  spec:
    containers:
    - sh: until [ -e /tmp/go ]; do sleep 1; done; sleep 1
      readinessProbe: {exec: {command: [cat, /tmp/up]}, periodSeconds: 2, failureThreshold: 100, timeoutSeconds: 20}
steps:
- {exec: touch /tmp/up, retry: true}
- ready: p
- exec: touch /tmp/go
- wait:
    .status.containerStatuses[0].restartCount: 1
    .status.containerStatuses[0].started: true
- hold:
    .status.containerStatuses[0].ready: false
  seconds: 3

about: Each time its HTTP liveness probe starts to fail a container is restarted, and its count rises by one.
objects:
- kind: Pod
  spec:
    containers:
    - sh: touch /tmp/health; httpd -f -p 8080 -h /tmp
      livenessProbe: {httpGet: {port: 8080, path: /health}, initialDelaySeconds: 2, periodSeconds: 1, timeoutSeconds: 20}
steps:
- ready: p
- &break {exec: rm /tmp/health, retry: true}
- wait: &once {".status.containerStatuses[0].restartCount": 1, ".status.containerStatuses[0].ready": true}
- {hold: *once, seconds: 3}
- *break
- wait: &twice {".status.containerStatuses[0].restartCount": 2, ".status.containerStatuses[0].ready": true}
- {hold: *twice, seconds: 3}
- {event: Unhealthy, match: "Liveness probe failed.*404"}

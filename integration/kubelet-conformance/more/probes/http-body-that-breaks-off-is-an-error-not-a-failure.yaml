about: A response with less body than it announced is thrown away, so a liveness probe kills nothing and a readiness probe never passes.
objects:
- kind: ConfigMap
  data:
    h: |
      while read -r l && [ ${#l} -gt 1 ]; do :; done
      printf 'HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nok'
- kind: Pod
  spec:
    volumes: [{name: v, configMap: {name: p}}]
    containers:
    - sh: nc -ll -p 81 -e sh /v/h
      volumeMounts: [{name: v, mountPath: /v}]
      livenessProbe: &probe {httpGet: {port: 81}, initialDelaySeconds: 3, periodSeconds: 1, timeoutSeconds: 20, failureThreshold: 2}
      readinessProbe: *probe
steps:
- {event: Unhealthy, match: 'Liveness probe errored and resulted in failure state: unexpected EOF'}
- {hold: {".status.containerStatuses[0].restartCount": 0, ".status.containerStatuses[0].ready": false}, seconds: 6}

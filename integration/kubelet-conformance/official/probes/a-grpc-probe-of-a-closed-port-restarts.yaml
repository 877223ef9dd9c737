about: A gRPC liveness probe that cannot connect fails, and the container is restarted.
objects:
- {kind: Pod, spec: {containers: [{livenessProbe: {grpc: {port: 2333}, periodSeconds: 2, failureThreshold: 1}}]}}
steps:
- {event: Unhealthy, match: Liveness probe failed}
- wait: {".status.containerStatuses[0].restartCount": "~^[1-9]"}

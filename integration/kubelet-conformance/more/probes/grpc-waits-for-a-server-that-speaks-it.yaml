about: A gRPC probe of a closed port, or of a server that speaks only HTTP/1, fails when its time is up.
objects:
- kind: Pod
  spec:
    containers:
    - {name: closed, readinessProbe: {grpc: {port: 81}, periodSeconds: 2}}
    - {name: web, sh: httpd -f -p 82, readinessProbe: {grpc: {port: 82}, initialDelaySeconds: 2, periodSeconds: 2}}
steps:
- event: Unhealthy
  match:
  - '\{closed\} Readiness probe failed: timeout: failed to connect service "\S+:81" within 1s: context deadline exceeded'
  - '\{web\} Readiness probe failed: timeout: failed to connect service "\S+:82" within 1s: context deadline exceeded'

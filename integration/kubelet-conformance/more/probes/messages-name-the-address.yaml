about: A refused connection and a late answer are reported with the probe's address.
objects:
- kind: Pod
  spec:
    containers:
    - {name: a, readinessProbe: {httpGet: {port: 81, path: /x}, periodSeconds: 2, timeoutSeconds: 20}}
    - {name: b, sh: nc -ll -p 82 -e sleep 60, readinessProbe: {httpGet: {port: 82}, periodSeconds: 2}}
    - {name: c, readinessProbe: {grpc: {port: 83}, periodSeconds: 2}}
steps:
- event: Unhealthy
  match:
  - '\{a\} Readiness probe failed: Get "http://\S+:81/x": dial tcp \S+:81: connect: connection refused'
  - '\{b\} Readiness probe failed: Get "http://\S+:82/": context deadline exceeded'
  - '\{c\} Readiness probe failed: .*failed to connect service "\S+:83"'

about: The API server reaches the pod behind an APIService. Busybox speaks no TLS, so the proof is the complaint about its answer.
objects:
- {kind: Service, spec: {selector: {app: api}, ports: [{port: 443, targetPort: 8443}]}}
- {kind: Secret, stringData: {answer: "HTTP/1.0 400 Plain\r\n\r\n"}}
- kind: Pod
  metadata: {labels: {app: api}}
  spec:
    volumes: [{name: v, secret: {secretName: p}}]
    containers:
    - sh: nc -ll -p 8443 -e sh -c 'cat /v/answer; cat >/dev/null'
      volumeMounts: [{name: v, mountPath: /v}]
      readinessProbe: {tcpSocket: {port: 8443}, periodSeconds: 2, timeoutSeconds: 20}
steps:
- ready: p
- apply:
    apiVersion: apiregistration.k8s.io/v1
    kind: APIService
    metadata: {name: v1.<<NS>>.example.com}
    spec:
      group: <<NS>>.example.com
      version: v1
      groupPriorityMinimum: 100
      versionPriority: 100
      insecureSkipTLSVerify: true
      service: {namespace: <<NS>>, name: p}
- wait:
    .status.conditions[0].message: ~server gave HTTP response to HTTPS client
  of: apiservice/v1.<<NS>>.example.com
cleanup: [delete apiservice v1.<<NS>>.example.com]

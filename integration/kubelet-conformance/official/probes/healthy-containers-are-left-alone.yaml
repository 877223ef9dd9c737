about: Liveness probes by exec, HTTP, TCP and gRPC that succeed restart nothing.
objects:
- kind: ConfigMap
  data:
    # HTTP/2 frames: SETTINGS and its acknowledgement; then, once the request has named its service, the headers,
    # a message with the status SERVING, and the trailers.
    grpc: |
      printf '\0\0\0\4\0\0\0\0\0\0\0\0\4\1\0\0\0\0'
      while read -r line; do case $line in *the-service*) break; esac; done
      printf '\0\0\24\1\4\0\0\0\1\210\17\20\20application/grpc'
      printf '\0\0\7\0\0\0\0\0\1\0\0\0\0\2\10\1'
      printf '\0\0\17\1\5\0\0\0\1\0\13grpc-status\1%s' 0
      echo >>/tmp/answered
      cat >/dev/null
- kind: Pod
  spec:
    volumes: [{name: v, configMap: {name: p}}]
    containers:
    - name: exec
      sh: touch /tmp/health; sleep 3600
      livenessProbe: {exec: {command: [cat, /tmp/health]}, <<: &timing {periodSeconds: 2, failureThreshold: 3, timeoutSeconds: 20}}
    - {name: http, sh: touch /tmp/health; httpd -f -p 8080 -h /tmp, livenessProbe: {httpGet: {port: 8080, path: /health}, <<: *timing}}
    - {name: tcp, sh: httpd -f -p 8081, livenessProbe: {tcpSocket: {port: 8081}, <<: *timing}}
    - name: grpc
      sh: nc -ll -p 5000 -e sh /v/grpc
      volumeMounts: [{name: v, mountPath: /v}]
      livenessProbe: {grpc: {port: 5000, service: "the-service\n"}, <<: *timing}
steps:
- ready: p
- {exec: "[ `wc -l </tmp/answered` -ge 6 ]", in: p -c grpc, retry: true}
- wait:
    .status.containerStatuses[*].restartCount: 0 0 0 0
    .status.containerStatuses[*].ready: true true true true

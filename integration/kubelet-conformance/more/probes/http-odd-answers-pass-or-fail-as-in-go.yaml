about: A 200 passes with bare LFs, any version or a megabyte of headers; it fails with a header that has no colon or a bad length.
objects:
- kind: ConfigMap
  data:
    h: |
      while read -r l && [ ${#l} -gt 1 ]; do :; done
      case $1 in
      a-bare) printf 'HTTP/2.0   200\nTransfer-Encoding : x\n\nok' ;;
      b-huge) printf 'HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 200 OK\r\nX: %01000000d\r\n\r\n' 0 ;;
      c-old) printf 'HTTP/1.0 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nok' ;;
      d-colon) printf 'HTTP/1.1 200 OK\r\nok\r\n\r\n' ;;
      e-length) printf 'HTTP/1.1 200 OK\r\nContent-Length: 2, 2\r\n\r\nok' ;;
      f-silent) ;;
      esac
- kind: Pod
  spec:
    volumes: [{name: v, configMap: {name: p}}]
    containers:
    - {name: a-bare, sh: nc -ll -p 81 -e sh /v/h a-bare, volumeMounts: &m [{name: v, mountPath: /v}], readinessProbe: {httpGet: {port: 81}, periodSeconds: 2, timeoutSeconds: 5}}
    - {name: b-huge, sh: nc -ll -p 82 -e sh /v/h b-huge, volumeMounts: *m, readinessProbe: {httpGet: {port: 82}, periodSeconds: 2, timeoutSeconds: 5}}
    - {name: c-old, sh: nc -ll -p 83 -e sh /v/h c-old, volumeMounts: *m, readinessProbe: {httpGet: {port: 83}, periodSeconds: 2, timeoutSeconds: 5}}
    - {name: d-colon, sh: nc -ll -p 84 -e sh /v/h d-colon, volumeMounts: *m, readinessProbe: {httpGet: {port: 84}, periodSeconds: 2, timeoutSeconds: 5}}
    - {name: e-length, sh: nc -ll -p 85 -e sh /v/h e-length, volumeMounts: *m, readinessProbe: {httpGet: {port: 85}, periodSeconds: 2, timeoutSeconds: 5}}
    - {name: f-silent, sh: nc -ll -p 86 -e sh /v/h f-silent, volumeMounts: *m, readinessProbe: {httpGet: {port: 86}, periodSeconds: 2, timeoutSeconds: 5}}
steps:
- event: Unhealthy
  match:
  - '\{d-colon\} Readiness probe failed: Get "\S+": net/http: HTTP/1.x transport connection broken: malformed MIME header'
  - '\{e-length\} Readiness probe failed: .*bad Content-Length "2, 2"'
  - '\{f-silent\} Readiness probe failed: Get "\S+": EOF'
- wait: {".status.containerStatuses[*].ready": true true true false false false}

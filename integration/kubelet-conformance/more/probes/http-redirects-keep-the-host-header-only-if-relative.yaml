about: A redirect is followed with a Referer, with the probe's Host header only if it is relative, and a hook offers gzip.
objects:
- kind: ConfigMap
  data:
    h: |
      seen=$(while read -r l && [ ${#l} -gt 1 ]; do printf '%s|' "$l"; done | tr -d '\r')
      echo "$seen" >/proc/1/fd/2
      case $seen in
      'GET /a/b '*) printf 'HTTP/1.1 302 Found\r\nLocation: ../c d\r\n\r\n' ;;
      'GET /c%20d '*) printf 'HTTP/1.1 307 Again\r\nLocation: http://%s:81/e\r\n\r\n' "$(hostname -i)" ;;
      *) printf 'HTTP/1.1 200 OK\r\n\r\n' ;;
      esac
- kind: Pod
  spec:
    volumes: [{name: v, configMap: {name: p}}]
    containers:
    - name: server
      sh: nc -ll -p 81 -e sh /v/h
      volumeMounts: [{name: v, mountPath: /v}]
      readinessProbe: {httpGet: {port: 81, path: /a/b, httpHeaders: [{name: host, value: site}]}, periodSeconds: 2, timeoutSeconds: 9}
      lifecycle: {postStart: {sleep: {seconds: 1}}}
    - {name: hooked, lifecycle: {postStart: {httpGet: {port: 81, path: //x/hook}}}}
steps:
- logs: p -c server
  match:
  - '^GET /c%20d HTTP/1.1\|Host: site\|.*\|Referer: http://\S+:81/a/b\|'
  - '^GET /e HTTP/1.1\|Host: [\d.]+:81\|'
  - '^GET /hook HTTP/1.1\|Host: \S+\|User-Agent: kube-lifecycle/\S+\|Accept: \*/\*\|Accept-Encoding: gzip\|$'
- ready: p

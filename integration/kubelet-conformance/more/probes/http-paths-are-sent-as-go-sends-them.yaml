about: A path keeps its dot segments and its query, is escaped only where it must be, and is taken literally if it is no URL.
objects:
- kind: ConfigMap
  data:
    h: |
      while read -r l && [ ${#l} -gt 1 ]; do echo "$l"; done | tr -d '\r' >/proc/1/fd/2
      printf 'HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n'
- kind: Pod
  spec:
    volumes: [{name: v, configMap: {name: p}}]
    containers:
    - {name: dots, sh: nc -ll -p 81 -e sh /v/h dots, volumeMounts: &m [{name: v, mountPath: /v}], readinessProbe: {httpGet: {port: 81, path: '/a/../b//./c\d?q="x y"#f'}, periodSeconds: 2, timeoutSeconds: 5}}
    - {name: percent, sh: nc -ll -p 82 -e sh /v/h percent, volumeMounts: *m, readinessProbe: {httpGet: {port: 82, path: "/100%?a=b"}, periodSeconds: 2, timeoutSeconds: 5}}
    - {name: login, sh: nc -ll -p 83 -e sh /v/h login, volumeMounts: *m, readinessProbe: {httpGet: {port: 83, path: "//u:p@other/x%2fy"}, periodSeconds: 2, timeoutSeconds: 5}}
    - {name: opaque, sh: nc -ll -p 84 -e sh /v/h opaque, volumeMounts: *m, readinessProbe: {httpGet: {port: 84, path: "localhost:84/x"}, periodSeconds: 2, timeoutSeconds: 5}}
steps:
- {logs: p -c dots, match: '^GET /a/\.\./b//\./c%5Cd\?q="x y" HTTP/1.1\nHost: \S+:81\nUser-Agent: \S+\nAccept: \*/\*\nConnection: close$'}
- {logs: p -c percent, match: '^GET /100%25%3Fa=b HTTP/1.1$'}
- {logs: p -c login, match: ['^GET /x%2fy HTTP/1.1$', '^Authorization: Basic dTpw$']}
- {event: Unhealthy, match: '\{opaque\} Readiness probe failed: Get "http:84/x": http: no Host in request URL'}

about: The API server's proxy carries every method to a pod or a Service, by port number or name, and TLS too.
objects:
- kind: Service
  spec:
    selector: {app: web}
    ports: [{name: named, port: 80, targetPort: first}, {name: numbered, port: 81, targetPort: 162}, {name: tls, port: 443}]
- kind: ConfigMap
  data:
    reply: |
      read -r method path rest
      while read -r line && [ ${#line} -gt 1 ]; do :; done
      body="$1 $method $path"
      printf 'HTTP/1.1 200 OK\r\nContent-Length: %s\r\nConnection: close\r\n\r\n' ${#body}
      [ $method = HEAD ] || printf %s "$body"
- kind: Pod
  metadata: {labels: {app: web}}
  spec:
    volumes: [{name: v, configMap: {name: p}}]
    containers:
    # Port 443 relays to the API server, which is the only TLS server at hand.
    - sh: >-
        nc -ll -p 160 -e sh /v/reply one & nc -ll -p 162 -e sh /v/reply two &
        nc -ll -p 443 -e nc $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT
      ports: [{name: first, containerPort: 160}]
      volumeMounts: [{name: v, mountPath: /v}]
steps:
- ready: p
- request:
  - GET /api/v1/namespaces/<<NS>>/pods/p/proxy/a/b
  - GET /api/v1/namespaces/<<NS>>/pods/http:p:162/proxy/
  - GET /api/v1/namespaces/<<NS>>/services/p:named/proxy/
  - GET /api/v1/namespaces/<<NS>>/services/http:p:numbered/proxy/
  is: "200 one GET /a/b\n200 two GET /\n200 one GET /\n200 two GET /"
- request:
  - HEAD /api/v1/namespaces/<<NS>>/pods/p/proxy/a
  - DELETE /api/v1/namespaces/<<NS>>/pods/p/proxy/a
  - OPTIONS /api/v1/namespaces/<<NS>>/pods/p/proxy/a
  - PATCH /api/v1/namespaces/<<NS>>/services/p:named/proxy/a
  - POST /api/v1/namespaces/<<NS>>/services/p:named/proxy/a
  - PUT /api/v1/namespaces/<<NS>>/services/p:named/proxy?b=c
  is: "200\n200 one DELETE /a\n200 one OPTIONS /a\n200 one PATCH /a\n200 one POST /a\n200 one PUT /?b=c"
- request:
  - GET /api/v1/namespaces/<<NS>>/pods/https:p:443/proxy/livez
  - GET /api/v1/namespaces/<<NS>>/services/https:p:tls/proxy/livez
  is: "200 ok\n200 ok"

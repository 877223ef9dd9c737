about: A request through the API server reaches a front end, which finds its back end by a Service's name, writes an entry and reads it back.
objects:
- {kind: Service, metadata: {name: front}, spec: {selector: {app: front}, ports: [{port: 80}]}}
- {kind: Service, metadata: {name: back}, spec: {selector: {app: back}, ports: [{port: 6379}]}}
- kind: ConfigMap
  data:
    front: |
      read -r method path rest
      while read -r line && [ ${#line} -gt 1 ]; do :; done
      printf 'HTTP/1.0 200 OK\r\n\r\n'
      echo "$method $path" | nc back 6379
    back: |
      read -r method path
      [ "$method" = GET ] || echo "$path" >/tmp/entry
      cat /tmp/entry
- kind: Deployment
  metadata: {name: front}
  spec:
    selector: {matchLabels: {app: front}}
    template:
      metadata: {labels: {app: front}}
      spec:
        volumes: &volumes [{name: v, configMap: {name: p}}]
        containers: [{sh: nc -ll -p 80 -e sh /v/front, volumeMounts: &mounts [{name: v, mountPath: /v}]}]
- kind: Deployment
  metadata: {name: back}
  spec:
    selector: {matchLabels: {app: back}}
    template:
      metadata: {labels: {app: back}}
      spec: {volumes: *volumes, containers: [{sh: nc -ll -p 6379 -e sh /v/back, volumeMounts: *mounts}]}
steps:
- {wait: {".items[*].status.readyReplicas": 1 1}, of: deployments}
- {request: PUT /api/v1/namespaces/<<NS>>/services/front/proxy/hello, is: 200 /hello}
- {request: GET /api/v1/namespaces/<<NS>>/services/front/proxy/, is: 200 /hello}
- delete: deployments --all --grace-period=0 --force
- gone: pods

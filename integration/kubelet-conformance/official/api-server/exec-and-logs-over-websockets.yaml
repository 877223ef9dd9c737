about: Exec over the first WebSocket protocol, which the API server passes on untranslated, sends only stdout; logs come over a WebSocket too.
objects:
- {kind: Pod, spec: {containers: [{sh: echo alive; sleep 3600}]}}
steps:
- ready: p
- websocket: /api/v1/namespaces/<<NS>>/pods/p/exec?stdout=1&stderr=1&container=main&command=echo&command=two+words
  protocol: channel.k8s.io
  is: "1:two words"
- {websocket: "/api/v1/namespaces/<<NS>>/pods/p/log?container=main", protocol: binary.k8s.io, is: alive}

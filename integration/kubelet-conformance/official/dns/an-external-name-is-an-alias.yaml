about: An ExternalName Service resolves as a CNAME that follows changes, and as an address once it is a ClusterIP Service.
objects:
- {kind: Service, spec: {type: ExternalName, externalName: one.example.com}}
- {kind: Pod, spec: {containers: [{}]}}
steps:
- ready: p
- {exec: &ask nslookup -type=cname p.<<NS>>.svc.cluster.local, match: canonical name = one.example.com, retry: true}
- {patch: {spec: {externalName: two.example.com}}, of: service/p}
- {exec: *ask, match: canonical name = two.example.com, retry: true}
- {patch: {spec: {type: ClusterIP, externalName: null, ports: [{port: 80}]}}, of: service/p}
- {kubectl: "get service p -o jsonpath={.spec.clusterIP}", match: ., save: IP}
- {exec: nslookup -type=a p.<<NS>>.svc.cluster.local, match: '^Address: <<IP>>$', retry: true}

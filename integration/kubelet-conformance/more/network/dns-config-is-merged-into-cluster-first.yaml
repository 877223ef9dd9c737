about: dnsConfig adds servers and searches after the cluster's, and replaces an option of the same name.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    dnsConfig:
      nameservers: [192.0.2.1]
      searches: [extra.test, cluster.local]
      options: [{name: ndots, value: "2"}, {name: edns0}]
    containers: [{sh: cat /etc/resolv.conf}]
steps:
- logs: p
  match: ['^nameserver \S+\nnameserver 192.0.2.1$', '^search <<NS>>.svc.cluster.local .*extra.test$', 'ndots:2', edns0]
  not: ndots:5

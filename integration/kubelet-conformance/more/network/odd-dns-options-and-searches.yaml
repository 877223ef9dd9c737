about: An option with an empty value has no colon, a later one replaces an earlier, and a search list keeps a lone dot and final dots.
objects:
- kind: Pod
  spec:
    dnsConfig:
      searches: [., a.test., _b.test, cluster.local]
      options: [{name: ndots, value: "2"}, {name: edns0, value: ""}, {name: ndots, value: "1"}]
    hostAliases: [{ip: 10.9.8.7}, {ip: "fd00::1", hostnames: [six]}]
    containers: [{}]
steps:
- ready: p
- {exec: cat /etc/resolv.conf, match: ['^search .* cluster.local .*\. a\.test\. _b\.test$', '^options (ndots:1 edns0|edns0 ndots:1)$']}
- {exec: cat /etc/hosts, match: ['^10.9.8.7\t$', '^fd00::1\tsix$']}

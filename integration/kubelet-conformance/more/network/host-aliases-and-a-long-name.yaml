about: hostAliases end the hosts file, and a long pod name is cut to a host name that does not end in a dash.
objects:
- kind: Pod
  metadata: {name: &name aaaaaaaaaabbbbbbbbbbccccccccccddddddddddeeeeeeeeeeffffffffffgg-cut}
  spec:
    restartPolicy: Never
    hostAliases: [{ip: 192.0.2.7, hostnames: [a.test, b.test]}]
    containers: [{sh: hostname; cat /etc/hosts}]
steps:
- logs: *name
  match: ['\Aa+b+c+d+e+f+gg\n# Kubernetes-managed hosts file\.$', 'gg\n\n# Entries added by HostAliases\.\n192.0.2.7\ta.test\tb.test\n\Z']

about: Adding a misspelt capability grants nothing, and one in lower case is granted.
objects:
- kind: Pod
  spec:
    containers: [{securityContext: {capabilities: {add: [NET_ADMN, net_admin, BPF], drop: [ALL, BPF]}}}]
steps:
- ready: p
- {exec: grep CapBnd /proc/1/status, match: '\s0+1000$'}

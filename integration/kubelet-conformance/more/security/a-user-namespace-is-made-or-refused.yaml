about: With hostUsers false, root is another user on the node and owns its volumes; a runtime that cannot do that starts no sandbox.
objects:
- kind: Pod
  spec:
    hostUsers: false
    volumes: [{name: v, emptyDir: {}}]
    containers:
    - securityContext: {procMount: Unmasked}
      volumeMounts: [{name: v, mountPath: /v}]
      sh: |
        read inside outside length </proc/self/uid_map
        [ $inside = 0 -a $outside -ge 65536 -a $length = 65536 -a "$(stat -c %u /v)" = 0 ] || exit 1
        grep -q /proc/keys /proc/mounts || exec sleep 3600
steps:
- {kubectl: "get events -o jsonpath={.items[*].message}", retry: true, match: "Started container|runtime does not support user namespaces"}
- wait: {".status.containerStatuses[0].state": "~running|ContainerCreating"}
- {hold: {".status.containerStatuses[0].state": "~running|ContainerCreating", ".status.containerStatuses[0].restartCount": 0}, seconds: 3}

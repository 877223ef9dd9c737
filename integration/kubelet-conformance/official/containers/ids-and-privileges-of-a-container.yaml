about: A container's own user and group apply; one that is not privileged cannot make a link, and a root that is not read-only can be written.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    containers:
    - {name: ids, sh: id -u; id -g, securityContext: {runAsUser: 1001, runAsGroup: 2002}}
    - {name: unprivileged, sh: ip link add name b0 type bridge || true, securityContext: {privileged: false}}
    - {name: writable, sh: touch /f && ls /f, securityContext: {readOnlyRootFilesystem: false}}
steps:
- wait: {.status.phase: Succeeded}
- {logs: p -c ids, is: "1001\n2002"}
- {logs: p -c unprivileged, match: Operation not permitted}
- {logs: p -c writable, is: /f}

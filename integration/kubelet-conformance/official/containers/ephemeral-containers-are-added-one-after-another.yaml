about: An ephemeral container runs beside the pod's own, with a log and exec, and goes on running when a second is added.
objects:
- {kind: Pod, spec: {containers: [{}]}}
steps:
- ready: p
- {patch: {spec: {ephemeralContainers: [{name: a, stdin: true, tty: true, sh: echo first; sleep 3600}]}}, subresource: ephemeralcontainers}
- {logs: p -c a, match: ^first}
- {patch: {spec: {ephemeralContainers: [{name: b}]}}, subresource: ephemeralcontainers}
- wait:
    .status.ephemeralContainerStatuses[*].state.running.startedAt: ~^\S+ \S+$
- {exec: echo inside, in: p -c a, is: inside}

about: The log of a container that has ended can be cut to its last line, its first byte or its last second.
objects:
- {kind: Pod, spec: {restartPolicy: Never, containers: [{sh: echo one; echo two; sleep 2}]}}
steps:
- wait: {.status.phase: Succeeded}
- {kubectl: logs p --tail=1, match: '\Atwo\n\Z'}
- {kubectl: logs p --limit-bytes=1, match: '\Ao\Z'}
- {kubectl: logs p --tail=1 --timestamps, match: '\A\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-][\d:]+) two\n\Z'}
- {kubectl: logs p --since=1s, is: ""}
- {kubectl: logs p --since=24h, is: "one\ntwo"}

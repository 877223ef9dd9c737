about: Keys of a Secret or a ConfigMap become variables, singly or all at once, under prefixes that need not be shell names.
objects:
- {kind: Secret, stringData: {s-1: hidden}}
- {kind: ConfigMap, data: {c-1: plain}}
- kind: Pod
  spec:
    restartPolicy: Never
    containers:
    - command: [env]
      env:
      - {name: SECRET, valueFrom: {secretKeyRef: {name: p, key: s-1}}}
      - {name: MAP, valueFrom: {configMapKeyRef: {name: p, key: c-1}}}
      envFrom:
      - {secretRef: &p {name: p}}
      - {secretRef: *p, prefix: "1-"}
      - {secretRef: *p, prefix: "$_-"}
      - {configMapRef: *p}
      - {configMapRef: *p, prefix: "1-"}
      - {configMapRef: *p, prefix: "$_-"}
steps:
- wait: {.status.phase: Succeeded}
- logs: p
  match: [^SECRET=hidden$, ^MAP=plain$, ^s-1=hidden$, ^1-s-1=hidden$, ^\$_-s-1=hidden$, ^c-1=plain$, ^1-c-1=plain$, ^\$_-c-1=plain$]

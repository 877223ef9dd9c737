about: A termination message is read from a path inside a volume, when it is not text, and from a log with no last newline.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    volumes: [{name: v, emptyDir: {}}]
    containers:
    - {name: a, sh: echo -n inside >/v/d/m, terminationMessagePath: /v/d/m, volumeMounts: [{name: v, mountPath: /v}]}
    - {name: b, sh: 'printf "a\377b" >/dev/termination-log'}
    - {name: c, sh: 'echo; echo log; printf last; exit 1', terminationMessagePolicy: FallbackToLogsOnError}
steps:
- wait:
    .status.phase: Failed
    ".status.containerStatuses[0].state.terminated.message": inside
    ".status.containerStatuses[1].state.terminated.message": ~^a.b$
    ".status.containerStatuses[2].state.terminated.message": "~log\\nlast"

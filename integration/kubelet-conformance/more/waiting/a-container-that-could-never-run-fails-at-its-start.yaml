about: A bad working directory, an empty command or a mount on the root is a StartError, so a pod that never restarts fails.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    volumes: [{name: v, emptyDir: {}}]
    containers:
    - {name: a, workingDir: tmp}
    - {name: b, workingDir: /etc/passwd}
    - {name: c, workingDir: /etc/passwd/below}
    - {name: d, command: [""], args: ["true"]}
    - {name: e, volumeMounts: [{name: v, mountPath: /}]}
steps:
- wait:
    .status.phase: Failed
    .status.containerStatuses[*].state.terminated.reason: StartError StartError StartError StartError StartError

about: Under Never a container that cannot start, or whose postStart fails, is terminated while its neighbour still runs.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    containers:
    - {name: a, command: [/no/such/program]}
    - {name: b, lifecycle: {postStart: {exec: {command: ["false"]}}}}
    - {name: c}
steps:
- wait:
    .status.phase: Running
    .status.containerStatuses[*].state.terminated.exitCode: 128 137
    .status.containerStatuses[2].ready: true

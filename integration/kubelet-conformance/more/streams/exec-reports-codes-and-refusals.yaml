about: exec keeps the streams apart, passes the exit code on, and fails for a missing program or an ended container.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    containers: [{name: a, workingDir: /tmp, env: [{name: A, value: one}]}, {name: b, sh: exit 0}]
steps:
- wait:
    .status.containerStatuses[0].ready: true
    .status.containerStatuses[1].state.terminated.exitCode: 0
- {exec: echo $A $PWD; echo err >&2; exit 42, in: p -c a, is: one /tmp, exit: 42, stderr: ^err$}
- {exec: kill -9 $$, in: p -c a, exit: 137}
- {kubectl: exec p -c a -- /no/such/program, exit: 1, stderr: no/such/program}
- {exec: "true", in: p -c b, exit: 1, stderr: 'container not found \("b"\)'}

about: A container whose postStart hook has not returned is still shown as waiting, and yet can be entered.
objects:
- kind: Pod
  spec:
    containers:
    - lifecycle: {postStart: {exec: {command: [sh, -c, 'until [ -e /tmp/go ]; do sleep 0.2; done']}}}
steps:
- {exec: touch /tmp/go, retry: true, timeout: 60}
- ready: p

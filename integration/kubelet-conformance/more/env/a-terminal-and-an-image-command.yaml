about: args alone replace the image's command, and a terminal sets TERM.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    containers:
    - {name: a, args: [sh, -c, "echo [$TERM] $PWD $PATH"]}
    - {name: b, tty: true, sh: "echo [$TERM]"}
steps:
- {logs: p -c a, match: '^\[\] / \S*/bin'}
- {logs: p -c b, match: '^\[xterm\]'}

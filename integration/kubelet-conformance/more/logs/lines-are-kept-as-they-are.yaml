about: A log keeps empty lines and text beyond ASCII, but not a carriage return before a newline.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    containers: [{sh: "printf 'a\\r\\n\\n  é€ \\n\\tb\\n'"}]
steps:
- wait: {.status.phase: Succeeded}
- {logs: p, is: "a\n\n  é€ \n\tb"}

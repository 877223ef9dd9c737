about: A pod whose postStart hook is slow is Pending, and can be deleted meanwhile.
objects:
- kind: Pod
  spec:
    containers: [{lifecycle: {postStart: {sleep: {seconds: 1}}}}, {name: slow, lifecycle: {postStart: {exec: {command: [sleep, "15"]}}}}]
steps:
- {event: Started, match: slow}
- wait: {.status.phase: Pending}
- delete: pod/p
- gone: pod/p

about: Another name for the image restarts a container under OnFailure, although it exits 0 at SIGTERM.
objects:
- kind: Pod
  spec:
    restartPolicy: OnFailure
    terminationGracePeriodSeconds: 30
    containers: [{sh: "trap 'exit 0' TERM; echo up; sleep 3600 & wait"}]
steps:
- {logs: p, is: up}
- {kubectl: "get pod p -o jsonpath={.status.containerStatuses[0].imageID}", match: ., save: ID}
- patch: {spec: {containers: [{name: main, image: "<<ID>>"}]}}
- wait:
    .status.containerStatuses[0].restartCount: 1
    .status.containerStatuses[0].ready: true
    .status.containerStatuses[0].lastState.terminated.exitCode: 0

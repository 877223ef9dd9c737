about: An ephemeral container with no image waits, one that cannot start ends, and a later one still runs.
objects:
- kind: Pod
  spec:
    containers: [{}]
steps:
- ready: p
- patch: {spec: {ephemeralContainers: [{name: a, image: "localhost:1/absent:1"}, {name: b, command: [/no/such/program]}]}}
  subresource: ephemeralcontainers
- wait:
    .status.ephemeralContainerStatuses[0].state.waiting.reason: ErrImageNeverPull
    .status.ephemeralContainerStatuses[1].lastState.terminated.reason: ~^(StartError)?$
    .status.ephemeralContainerStatuses[1].containerID: ~.
- patch: {spec: {ephemeralContainers: [{name: c}]}}
  subresource: ephemeralcontainers
- {exec: hostname, in: p -c c, is: p, retry: true}
- wait:
    .status.phase: Running
    .status.conditions[?(@.type=="Ready")].status: "True"
    .status.ephemeralContainerStatuses[?(@.name=="b")].restartCount: 0

about: A failing init container is restarted with backoff, and the pod stays Pending.
objects:
- kind: Pod
  spec:
    initContainers: [{name: good, sh: exit 0}, {name: bad, sh: printf why >/dev/termination-log; exit 3}]
    containers: [{}]
steps:
- wait:
    .status.phase: Pending
    .status.initContainerStatuses[*].ready: true false
    .status.initContainerStatuses[*].started: false false
    .status.initContainerStatuses[0].restartCount: 0
    .status.initContainerStatuses[1].state.waiting.reason: CrashLoopBackOff
    .status.initContainerStatuses[1].lastState.terminated.message: why
    .status.containerStatuses[0].state.waiting.reason: PodInitializing
    .status.conditions[?(@.type=="Initialized")].message: "containers with incomplete status: [bad]"
    .status.conditions[?(@.type=="Ready")].message: "containers with unready status: [main]"
- {event: BackOff, match: '^Warning spec.initContainers\{bad\}'}

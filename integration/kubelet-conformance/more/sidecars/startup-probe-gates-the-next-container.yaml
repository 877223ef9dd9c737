about: The next init container waits for a sidecar's startup probe, and the pod is not Initialized meanwhile.
objects:
- kind: Pod
  spec:
    initContainers:
    - name: side
      restartPolicy: Always
      startupProbe: {exec: {command: [cat, /tmp/up]}, periodSeconds: 1, failureThreshold: 600, timeoutSeconds: 20}
    - {name: next, sh: exit 0}
    containers: [{}]
steps:
- wait:
    .status.initContainerStatuses[0].state.running.startedAt: ~.
- hold:
    .status.phase: Pending
    .status.initContainerStatuses[0].started: false
    .status.initContainerStatuses[1].state.waiting.reason: PodInitializing
    .status.conditions[?(@.type=="Initialized")].message: "containers with incomplete status: [side next]"
    .status.conditions[?(@.type=="Ready")].message: "containers with unready status: [side main]"
  seconds: 3
- {exec: touch /tmp/up, in: p -c side}
- ready: p

about: A failed startup probe restarts the container within the probe's own grace period, and its output is in the event.
objects:
- kind: Pod
  metadata: {name: p}
  spec:
    terminationGracePeriodSeconds: 600
    volumes: [{name: v, emptyDir: {}}]
    containers:
    - sh: trap 'touch /v/second' TERM; until [ -e /v/end ]; do sleep 1; done
      volumeMounts: [{name: v, mountPath: /v}]
      lifecycle: {preStop: {exec: {command: [sh, -c, "[ ! -e /v/second ] || touch /v/end"]}}}
      startupProbe:
        exec: {command: [sh, -c, "echo not yet >&2; [ -e /v/second ]"]}
        periodSeconds: 2
        failureThreshold: 2
        timeoutSeconds: 20
        terminationGracePeriodSeconds: 3
steps:
- {event: Unhealthy, match: "Startup probe failed: not yet"}
- {event: Killing, match: "failed startup probe, will be restarted"}
- wait:
    .status.containerStatuses[0].started: true
    .status.containerStatuses[0].restartCount: 1
    .status.containerStatuses[0].lastState.terminated.exitCode: 137

about: A container becomes ready no sooner than its initial delay; one whose readiness probe always fails stays unready and is not restarted.
objects:
- {kind: Pod, spec: {containers: [{sh: httpd -f -p 80, readinessProbe: {tcpSocket: {port: 80}, initialDelaySeconds: 10, periodSeconds: 2}}]}}
- {kind: Pod, metadata: {name: never}, spec: {containers: [{readinessProbe: {exec: {command: ["false"]}, periodSeconds: 2, timeoutSeconds: 20}}]}}
steps:
- ready: p
- {kubectl: "get pod p -o jsonpath={.status.containerStatuses[0].state.running.startedAt}", save: STARTED}
- {kubectl: "get pod p -o 'jsonpath={.status.conditions[?(@.type==\"Ready\")].lastTransitionTime}'", save: READY}
- exec: |
    seconds() { date -u -D %Y-%m-%dT%H:%M:%SZ -d $1 +%s; }
    echo $((`seconds <<READY>>` - `seconds <<STARTED>>`))
  match: '^[1-9]\d+$'
- {event: Unhealthy, of: pod/never, match: Readiness probe failed}
- hold:
    .items[*].status.phase: Running Running
    .items[*].status.conditions[?(@.type=="Ready")].status: False True
    .items[*].status.containerStatuses[0].restartCount: 0 0
  of: pods
  seconds: 4

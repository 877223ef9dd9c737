about: activeDeadlineSeconds that is set on a running pod fails it.
objects:
- {kind: Pod, spec: {containers: [{}]}}
steps:
- ready: p
- patch: {spec: {activeDeadlineSeconds: 5}}
- wait: {.status.phase: Failed, .status.reason: DeadlineExceeded}

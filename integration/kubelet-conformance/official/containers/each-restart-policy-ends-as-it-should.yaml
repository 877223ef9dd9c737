about: A container that fails, then succeeds, then keeps running ends at its first, second or third run under Never, OnFailure and Always.
objects:
- kind: Pod
  metadata: {name: always}
  spec: &spec
    volumes: [{name: v, emptyDir: {medium: Memory}}]
    containers:
    - sh: echo >>/v/runs; case `wc -l </v/runs` in 1) exit 1;; 2) exit 0;; esac; sleep 3600
      volumeMounts: [{name: v, mountPath: /v}]
- {kind: Pod, metadata: {name: never}, spec: {<<: *spec, restartPolicy: Never}}
- {kind: Pod, metadata: {name: on-failure}, spec: {<<: *spec, restartPolicy: OnFailure}}
steps:
- wait:
    .items[*].status.phase: Running Failed Succeeded
    .items[*].status.containerStatuses[0].restartCount: 2 0 1
    .items[*].status.containerStatuses[0].state.terminated.exitCode: 1 0
    .items[*].status.conditions[?(@.type=="Ready")].status: True False False
  of: pods
- delete: pods --all
- gone: pods

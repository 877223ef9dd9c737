about: A client can write a running pod's message, reason and readiness; the container runs on, and the kubelet makes the pod Ready again.
objects:
- {kind: Pod, spec: {containers: [{}]}}
steps:
- ready: p
- kubectl: >-
    patch pod p --subresource=status -o 'jsonpath={.status.reason} {.status.message}'
    -p '{"status": {"reason": "Mine", "message": "by a client"}}'
  is: Mine by a client
- kubectl: >-
    patch pod p --subresource=status -o 'jsonpath={.status.conditions[?(@.status=="False")].type}'
    -p '{"status": {"conditions": [{"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": "False"}]}}'
  is: Ready ContainersReady
- wait:
    .status.conditions[*].status: True True True True True
    .status.containerStatuses[0].restartCount: 0
- kubectl: delete --raw /api/v1/namespaces/<<NS>>/pods
- gone: pod/p

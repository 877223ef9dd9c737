about: After a failing init container nothing ever leaves PodInitializing; under Always it is retried, and under Never the pod fails.
objects:
- {kind: ConfigMap}
steps:
- {kubectl: "get configmap p -o jsonpath={.metadata.resourceVersion}", save: VERSION}
- apply: {kind: Pod, spec: {initContainers: [{name: a, sh: "false"}, {name: b, sh: "true"}], containers: [{}]}}
- apply: {kind: Pod, metadata: {name: never}, spec: {restartPolicy: Never, initContainers: [{name: a, sh: "true"}, {name: b, sh: "false"}], containers: [{}]}}
- wait:
    .status.phase: Failed
    .status.initContainerStatuses[*].state.terminated.exitCode: 0 1
    .status.conditions[?(@.type=="Initialized")].reason: ContainersNotInitialized
    .status.conditions[?(@.type=="Initialized")].message: "containers with incomplete status: [b]"
  of: pod/never
- wait: {".status.initContainerStatuses[0].lastState.terminated.exitCode": 1}
- kubectl: get --raw /api/v1/namespaces/<<NS>>/pods?watch=1&timeoutSeconds=2&resourceVersion=<<VERSION>>
  match: '"phase":"Failed"'
  not: '"containerStatuses":\[\{"name":"main","state":(?!\{"waiting":\{"reason":"PodInitializing")'
- wait:
    .status.phase: Pending
    .status.initContainerStatuses[0].restartCount: ~^[2-9]
    .status.initContainerStatuses[1].state.waiting.reason: PodInitializing
    .status.conditions[?(@.type=="Initialized")].reason: ContainersNotInitialized
    .status.conditions[?(@.type=="Initialized")].message: "containers with incomplete status: [a b]"

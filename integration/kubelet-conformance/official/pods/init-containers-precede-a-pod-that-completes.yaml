about: Under Never two init containers and then the main one complete, and in no version of the pod does a container wait for another reason.
objects:
- {kind: ConfigMap}
steps:
- {kubectl: "get configmap p -o jsonpath={.metadata.resourceVersion}", save: VERSION}
- apply: {kind: Pod, spec: {restartPolicy: Never, initContainers: [{name: a, sh: "true"}, {name: b, sh: "true"}], containers: [{sh: "true"}]}}
- wait:
    .status.phase: Succeeded
    .status.conditions[?(@.type=="Initialized")].status: "True"
    .status.initContainerStatuses[*].ready: true true
    .status.initContainerStatuses[*].state.terminated.exitCode: 0 0
- kubectl: get --raw /api/v1/namespaces/<<NS>>/pods?watch=1&timeoutSeconds=2&resourceVersion=<<VERSION>>
  match: '"phase":"Succeeded"'
  not:
  - '"waiting":\{(?!"reason":"PodInitializing")'
  - '"type":"Initialized"[^}]*"status":"True"[\s\S]*"type":"Initialized"[^}]*"status":"False"'

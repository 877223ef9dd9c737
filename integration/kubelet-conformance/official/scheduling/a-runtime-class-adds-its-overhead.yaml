about: A pod of a RuntimeClass with an overhead carries that overhead, and is given a node.
objects:
- {apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: <<NS>>}, handler: runc, overhead: {podFixed: {cpu: 10m, memory: 1Mi}}}
steps:
- apply: {kind: Pod, spec: {runtimeClassName: <<NS>>, containers: [{}]}}
- wait:
    .spec.overhead.cpu: 10m
    .spec.overhead.memory: 1Mi
    .spec.nodeName: ~.
    .status.conditions[?(@.type=="PodScheduled")].status: "True"
cleanup: [delete runtimeclass <<NS>>]

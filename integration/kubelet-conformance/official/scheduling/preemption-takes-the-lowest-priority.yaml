about: A pod of high priority, and then a critical one, each preempt only the pod of the lowest priority that holds what they need.
objects:
- {apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: <<NS>>-medium}, value: 10}
- {apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: <<NS>>-high}, value: 100}
steps:
- {kubectl: "get nodes -o jsonpath={.items[-1].metadata.name}", save: NODE}
- {patch: {status: {capacity: {example.com/<<NS>>: 5}}}, of: node/<<NODE>>, subresource: status}
- {wait: {.status.allocatable: '~<<NS>>":"5"'}, of: node/<<NODE>>}
- apply: {kind: Pod, metadata: {name: low}, spec: {containers: &two [{resources: {limits: {example.com/<<NS>>: 2}}}]}}
- apply: {kind: Pod, metadata: {name: medium}, spec: {priorityClassName: <<NS>>-medium, containers: *two}}
- ready: [low, medium]
- apply: {kind: Pod, metadata: {name: high}, spec: {priorityClassName: <<NS>>-high, containers: *two}}
- ready: high
- {wait: {".items[*].metadata.name": high medium, ".items[*].metadata.deletionTimestamp": ""}, of: pods}
- apply: {kind: Pod, metadata: {name: critical}, spec: {priorityClassName: system-cluster-critical, containers: *two}}
- ready: critical
- {wait: {".items[*].metadata.name": critical high, ".items[*].metadata.deletionTimestamp": ""}, of: pods}
- patch: {status: {capacity: {example.com/<<NS>>: null}, allocatable: {example.com/<<NS>>: null}}}
  of: node/<<NODE>>
  subresource: status
cleanup: [delete priorityclass <<NS>>-medium <<NS>>-high]

about: A pod preempts the two lower of three ReplicaSets' pods; each is replaced once, and no replacement takes the room back.
objects:
- {apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: <<NS>>-2}, value: 2}
- {apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: <<NS>>-3}, value: 3}
- {apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: <<NS>>-4}, value: 4}
steps:
- {kubectl: "get nodes -o jsonpath={.items[0].metadata.name}", save: NODE}
- {patch: {status: {capacity: {example.com/<<NS>>: 20}}}, of: node/<<NODE>>, subresource: status}
- {wait: {.status.allocatable: '~<<NS>>":"20"'}, of: node/<<NODE>>}
- apply:
    kind: ReplicaSet
    metadata: {name: a}
    spec:
      selector: {matchLabels: {app: a}}
      template: {metadata: {labels: {app: a}}, spec: {containers: [{resources: {limits: {example.com/<<NS>>: 4}}}]}}
- apply:
    kind: ReplicaSet
    metadata: {name: b}
    spec:
      selector: {matchLabels: {app: b}}
      template: {metadata: {labels: {app: b}}, spec: {priorityClassName: <<NS>>-2, containers: [{resources: {limits: {example.com/<<NS>>: 6}}}]}}
- apply:
    kind: ReplicaSet
    metadata: {name: c}
    spec:
      selector: {matchLabels: {app: c}}
      template: {metadata: {labels: {app: c}}, spec: {priorityClassName: <<NS>>-3, containers: [{resources: {limits: {example.com/<<NS>>: 9}}}]}}
- {wait: {".items[*].status.readyReplicas": 1 1 1}, of: replicasets}
- apply: {kind: Pod, spec: {priorityClassName: <<NS>>-4, containers: [{resources: {limits: {example.com/<<NS>>: 10}}}]}}
- ready: p
- {wait: &settled {".items[*].status.phase": Pending Pending Running Running, ".items[*].spec.nodeName": <<NODE>> <<NODE>>}, of: pods}
- {hold: *settled, of: pods, seconds: 3}
- {event: SuccessfulCreate, of: replicaset/a, match: '\A(.+\n){2}\Z'}
- {event: SuccessfulCreate, of: replicaset/b, match: '\A(.+\n){2}\Z'}
- {event: SuccessfulCreate, of: replicaset/c, match: '\A.+\n\Z'}
- patch: {status: {capacity: {example.com/<<NS>>: null}, allocatable: {example.com/<<NS>>: null}}}
  of: node/<<NODE>>
  subresource: status
cleanup: [delete priorityclass <<NS>>-2 <<NS>>-3 <<NS>>-4]

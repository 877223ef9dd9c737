about: A pod that names its node fails once others have used up an extended resource, but runs if the node has no such resource at all.
objects:
- {kind: Pod, spec: {containers: [{}]}}
steps:
- ready: p
- {kubectl: "get pod p -o jsonpath={.spec.nodeName}", match: ., save: NODE}
- apply: {kind: Pod, metadata: {name: unknown}, spec: {nodeName: <<NODE>>, containers: [{resources: {limits: {example.com/<<NS>>-other: 1}}}]}}
- ready: unknown
- {patch: {status: {capacity: {example.com/<<NS>>: 3}}}, of: node/<<NODE>>, subresource: status}
- {wait: {.status.allocatable: '~<<NS>>":"3"'}, of: node/<<NODE>>}
- apply: {kind: Pod, metadata: {name: first}, spec: &two {nodeName: <<NODE>>, containers: [{resources: {limits: {example.com/<<NS>>: 2}}}]}}
- ready: first
- apply: {kind: Pod, metadata: {name: second}, spec: *two}
- {wait: {.status.phase: Failed, .status.reason: OutOfexample.com/<<NS>>, .status.message: '~requested: 2, used: 2, capacity: 3$'}, of: pod/second}
- {event: OutOfexample.com/<<NS>>, of: pod/second}
- apply: {kind: Pod, metadata: {name: third}, spec: {containers: [{resources: {limits: {example.com/<<NS>>: 2}}}]}}
- {wait: {'.status.conditions[?(@.type=="PodScheduled")].message': '~^0/\d+ nodes are available: \d+ Insufficient example.com/<<NS>>\.'}, of: pod/third}
- {patch: {status: {capacity: {example.com/<<NS>>: 4}}}, of: node/<<NODE>>, subresource: status}
- ready: third
- {patch: {status: {capacity: {example.com/<<NS>>: null}}}, of: node/<<NODE>>, subresource: status}

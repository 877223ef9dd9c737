about: While its victim stops, a preemptor names its node, and the victim has the scheduler's event and message.
objects:
- {kind: Pod, spec: {containers: [{}]}}
steps:
- ready: p
- {kubectl: "get pod p -o jsonpath={.spec.nodeName}", match: ., save: NODE}
- {kubectl: "get namespace <<NS>> -o jsonpath={.metadata.uid}", save: UID}
- apply: {apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: <<NS>>, ownerReferences: [{apiVersion: v1, kind: Namespace, name: <<NS>>, uid: <<UID>>}]}, value: 30}
- {patch: {status: {capacity: {example.com/<<NS>>: 1}}}, of: node/<<NODE>>, subresource: status}
- apply: {kind: Pod, metadata: {name: low}, spec: {terminationGracePeriodSeconds: 100, containers: &one [{sh: "trap : TERM; until [ -e /tmp/stop ]; do sleep 0.2; done", resources: {limits: {example.com/<<NS>>: 1}}}]}}
- ready: low
- apply: {kind: Pod, metadata: {name: top}, spec: {priorityClassName: <<NS>>, containers: *one}}
- {wait: {.status.nominatedNodeName: <<NODE>>, '.status.conditions[?(@.type=="PodScheduled")].reason': Unschedulable}, of: pod/top}
- {wait: {.metadata.deletionTimestamp: ~., '.status.conditions[?(@.type=="DisruptionTarget")].message': "default-scheduler: preempting to accommodate a higher priority pod"}, of: pod/low}
- {event: Preempted, of: pod/low, match: "^Normal +Preempted by pod [0-9a-f-]+ on node <<NODE>>$"}
- {exec: "(sleep 1; touch /tmp/stop) >/dev/null 2>&1 &", in: low}
- ready: top
- {patch: {status: {capacity: {example.com/<<NS>>: null}}}, of: node/<<NODE>>, subresource: status}

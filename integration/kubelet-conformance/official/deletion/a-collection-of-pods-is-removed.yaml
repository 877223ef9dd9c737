about: Pods that are deleted together by a label go once their containers have stopped, and the last version of each is marked as deleted.
objects:
- {kind: Pod, metadata: {labels: &doomed {doomed: "yes"}}, spec: {containers: [{}]}}
- {kind: Pod, metadata: {name: q, labels: *doomed}, spec: {restartPolicy: Never, containers: [{}]}}
- {kind: Pod, metadata: {name: crashing, labels: *doomed}, spec: {restartPolicy: Never, containers: [{command: ["false"]}]}}
steps:
- ready: [p, q]
- {wait: {".status.containerStatuses[0].state.terminated.reason": Error}, of: pod/crashing}
- {kubectl: "get --raw /api/v1/namespaces/<<NS>>/pods?limit=1", match: '"name":"crashing"'}
- {kubectl: "annotate pod p seen=yes -o jsonpath={.metadata.resourceVersion}", save: VERSION}
- kubectl: delete --raw /api/v1/namespaces/<<NS>>/pods?labelSelector=doomed
- gone: pods
- kubectl: get --raw /api/v1/namespaces/<<NS>>/pods?watch=1&timeoutSeconds=2&resourceVersion=<<VERSION>>
  match: '"type":"DELETED".*"metadata":\{"name":"p",.*"deletionTimestamp"'

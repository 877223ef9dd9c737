about: A partition keeps the lower pod at the old version, even when it is deleted; lifting it updates that pod, and a rollback restores both.
objects:
- kind: StatefulSet
  spec:
    replicas: 2
    updateStrategy: {rollingUpdate: {partition: 1}}
    selector: {matchLabels: {app: s}}
    template: {metadata: {labels: {app: s}}, spec: {containers: [{sh: echo $VERSION; sleep 3600, env: [{name: VERSION, value: old}]}]}}
steps:
- ready: [p-0, p-1]
- {kubectl: "get statefulset p -o jsonpath={.status.currentRevision}", match: ., save: FIRST}
- kubectl: set env statefulset/p VERSION=new
- {logs: p-1, is: new}
- {kubectl: "get pod p-0 -o jsonpath={.metadata.uid}", save: UID}
- delete: pod/p-0
- {wait: {.metadata.uid: "~^(?!<<UID>>).", ".status.containerStatuses[0].ready": true}, of: pod/p-0}
- {logs: p-0, is: old}
- {patch: {spec: {updateStrategy: {rollingUpdate: {partition: 0}}}}, of: statefulset/p}
- {logs: p-0, is: new}
- kubectl: set env statefulset/p VERSION=old
- {logs: p-1, is: old}
- {logs: p-0, is: old}
- {wait: {.status.currentRevision: <<FIRST>>, .status.updateRevision: <<FIRST>>, .status.readyReplicas: 2}, of: statefulset/p}

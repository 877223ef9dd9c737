about: An evicted pod ends Failed and keeps its DisruptionTarget condition, so a Job that ignores those replaces it and completes.
objects:
- kind: Job
  spec:
    backoffLimit: 0
    podFailurePolicy: {rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}]}
    template: {spec: {restartPolicy: Never, containers: [{sh: "until [ -e /tmp/go ]; do sleep 1; done; sleep 1"}]}}
steps:
- {wait: {.status.ready: 1}, of: job/p}
- {kubectl: "get pods -o jsonpath={.items[0].metadata.name}", save: POD}
- kubectl: create --raw /api/v1/namespaces/<<NS>>/pods/<<POD>>/eviction -f -
  stdin: '{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "<<POD>>"}}'
- gone: pod/<<POD>>
- {wait: {".items[*].status.containerStatuses[0].ready": true}, of: pods}
- {exec: touch /tmp/go, in: job/p}
- wait:
    .status.conditions[?(@.type=="Complete")].status: "True"
    .status.failed: ""
  of: job/p

about: A Deployment scales, replaces its pods one by one, drops the old ReplicaSet once its pods have gone, and takes its pods along.
objects:
- kind: Deployment
  spec:
    revisionHistoryLimit: 0
    selector: {matchLabels: {app: d}}
    template: {metadata: {labels: {app: d}}, spec: {containers: [{env: [{name: VERSION, value: old}]}]}}
steps:
- kubectl: rollout status deployment/p
- kubectl: scale deployment/p --replicas=2
- {wait: {.status.availableReplicas: 2}, of: deployment/p}
- kubectl: set env deployment/p VERSION=new
- kubectl: rollout status deployment/p
- {wait: {".items[*].spec.containers[0].env[0].value": new new}, of: pods}
- {wait: {".items[*].status.readyReplicas": 2, ".items[*].spec.replicas": 2}, of: replicasets}
- {exec: echo $VERSION, in: deployment/p, is: new}
- kubectl: delete --raw /apis/apps/v1/namespaces/<<NS>>/deployments
- gone: pods

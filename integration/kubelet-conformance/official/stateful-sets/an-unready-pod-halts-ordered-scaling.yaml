about: A StatefulSet neither grows nor shrinks while its first pod is not ready, and does both once it is.
objects:
- kind: StatefulSet
  spec:
    selector: {matchLabels: {app: s}}
    template:
      metadata: {labels: {app: s}}
      spec:
        containers:
        - sh: touch /tmp/up; httpd -f -p 80 -h /tmp
          readinessProbe: {httpGet: {port: 80, path: /up}, periodSeconds: 1, failureThreshold: 1, timeoutSeconds: 20}
steps:
- {wait: {.status.readyReplicas: 1}, of: statefulset/p}
- {exec: rm /tmp/up, in: p-0}
- {wait: {.status.availableReplicas: 0}, of: statefulset/p}
- kubectl: scale statefulset/p --replicas=2
- {hold: {".items[*].metadata.name": p-0}, of: pods, seconds: 3}
- {exec: touch /tmp/up, in: p-0}
- {wait: {.status.readyReplicas: 2}, of: statefulset/p}
- {exec: rm /tmp/up, in: p-0}
- {wait: {.status.readyReplicas: 1}, of: statefulset/p}
- kubectl: scale statefulset/p --replicas=1
- {hold: {".items[*].metadata.name": p-0 p-1, ".items[*].metadata.deletionTimestamp": ""}, of: pods, seconds: 3}
- {exec: touch /tmp/up, in: p-0}
- gone: pod/p-1
- kubectl: delete --raw /apis/apps/v1/namespaces/<<NS>>/statefulsets
- gone: pods

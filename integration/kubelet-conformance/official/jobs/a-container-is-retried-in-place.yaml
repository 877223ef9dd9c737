about: Under OnFailure a Job's container that fails once is restarted in its pod, and the Job completes with no failed pod.
objects:
- kind: Job
  spec:
    template:
      spec:
        restartPolicy: OnFailure
        volumes: [{name: v, emptyDir: {}}]
        containers: [{sh: "[ -e /v/ran ] || { touch /v/ran; exit 1; }", volumeMounts: [{name: v, mountPath: /v}]}]
steps:
- wait:
    .status.conditions[?(@.type=="Complete")].status: "True"
    .status.failed: ""
  of: job/p
- {wait: {".items[*].status.containerStatuses[0].restartCount": 1}, of: pods}

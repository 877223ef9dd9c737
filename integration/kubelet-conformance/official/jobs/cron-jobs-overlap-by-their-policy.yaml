about: While a CronJob's pod still runs at the next minute, Allow starts a second, Forbid starts none, and Replace stops it for a new one.
objects:
- &cron
  apiVersion: batch/v1
  kind: CronJob
  metadata: {name: allow}
  spec: &spec
    schedule: "* * * * *"
    jobTemplate:
      spec:
        template:
          spec:
            restartPolicy: Never
            terminationGracePeriodSeconds: 1
            containers: [{name: main, image: "localhost/busybox:test", imagePullPolicy: Never, command: [sleep, "3600"]}]
- {<<: *cron, metadata: {name: forbid}, spec: {<<: *spec, concurrencyPolicy: Forbid}}
- {<<: *cron, metadata: {name: replace}, spec: {<<: *spec, concurrencyPolicy: Replace}}
steps:
- {kubectl: get pods --no-headers, match: ['^allow-\S+ +1/1', '^forbid-\S+ +1/1', '^replace-\S+ +1/1'], retry: true, timeout: 180}
- {event: JobAlreadyActive, of: cronjob/forbid}
- {event: SuccessfulDelete, of: cronjob/replace}
- kubectl: get pods --no-headers
  match: '\A(allow-\S+ +1/1 +Running.*\n){2,}forbid-\S+ +1/1 +Running.*\nreplace-\S+ +1/1 +Running.*\n\Z'
  retry: true

about: Once a success policy is met, by a count or by an index, the pods that still run are stopped and the Job completes.
objects:
- kind: Job
  metadata: {name: by-count}
  spec:
    <<: &indexed
      completionMode: Indexed
      completions: 2
      parallelism: 2
      template: {spec: {restartPolicy: Never, containers: [{sh: "[ $JOB_COMPLETION_INDEX = 0 ] || sleep 3600"}]}}
    successPolicy: {rules: [{succeededCount: 1}]}
- kind: Job
  metadata: {name: by-index}
  spec: {<<: *indexed, successPolicy: {rules: [{succeededIndexes: "0"}]}}
steps:
- wait:
    .items[*].status.conditions[?(@.type=="Complete")].reason: SuccessPolicy SuccessPolicy
    .items[*].status.completedIndexes: 0 0
    .items[*].status.ready: 0 0
    .items[*].status.terminating: 0 0
  of: jobs

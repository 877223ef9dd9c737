about: A failing index is retried up to its own limit, or not at all under FailIndex, while the others complete; maxFailedIndexes ends the Job.
objects:
- kind: Job
  metadata: {name: retried}
  spec:
    <<: &indexed
      completionMode: Indexed
      completions: 2
      parallelism: 2
      template: {spec: {restartPolicy: Never, containers: [{sh: exit $JOB_COMPLETION_INDEX}]}}
    backoffLimitPerIndex: 1
- kind: Job
  metadata: {name: final}
  spec:
    <<: *indexed
    backoffLimitPerIndex: 1
    podFailurePolicy: {rules: [{action: FailIndex, onExitCodes: {operator: In, values: [1]}}]}
- kind: Job
  metadata: {name: capped}
  spec: {<<: *indexed, completions: 3, parallelism: 1, backoffLimitPerIndex: 0, maxFailedIndexes: 0}
steps:
- wait:
    .items[*].metadata.name: capped final retried
    .items[*].status.conditions[?(@.type=="Failed")].reason: MaxFailedIndexesExceeded FailedIndexes FailedIndexes
    .items[*].status.completedIndexes: 0 0 0
    .items[*].status.failedIndexes: 1 1 1
    .items[*].status.failed: 1 1 2
  of: jobs

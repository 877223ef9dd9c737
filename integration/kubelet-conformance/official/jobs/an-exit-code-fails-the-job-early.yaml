about: An exit code that the failure policy names fails the Job at once, and its other pod is stopped.
objects:
- kind: Job
  spec:
    completionMode: Indexed
    completions: 2
    parallelism: 2
    podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: In, values: [42]}}]}
    template: {spec: {restartPolicy: Never, containers: [{sh: "[ $JOB_COMPLETION_INDEX = 0 ] && exit 42; sleep 3600"}]}}
steps:
- wait:
    .status.conditions[?(@.type=="Failed")].reason: PodFailurePolicy
    .status.conditions[?(@.type=="Failed")].message: ~exit code 42
    .status.terminating: 0
  of: job/p

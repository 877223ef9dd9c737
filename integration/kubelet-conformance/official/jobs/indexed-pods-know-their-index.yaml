about: Each pod of an Indexed Job has its index in a variable and in its host name, and the Job meets a success policy that needs all.
objects:
- kind: Job
  spec:
    completionMode: Indexed
    completions: 2
    parallelism: 2
    successPolicy: {rules: [{succeededCount: 2}]}
    template: {spec: {restartPolicy: Never, containers: [{sh: echo $JOB_COMPLETION_INDEX `hostname`}]}}
steps:
- wait:
    .status.conditions[?(@.type=="SuccessCriteriaMet")].reason: SuccessPolicy
    .status.conditions[?(@.type=="Complete")].status: "True"
    .status.completedIndexes: 0,1
  of: job/p
- {logs: -l job-name=p, match: [^0 p-0$, ^1 p-1$]}

about: A sysctl that is not safe makes the node reject the pod.
objects:
- kind: Pod
  spec:
    securityContext: {sysctls: [{name: kernel.msgmax, value: "10000"}]}
    containers: [{}]
steps:
- wait:
    .status.phase: Failed
    .status.reason: SysctlForbidden
    .status.message: 'Pod was rejected: forbidden sysctl: "kernel.msgmax" not allowlisted'

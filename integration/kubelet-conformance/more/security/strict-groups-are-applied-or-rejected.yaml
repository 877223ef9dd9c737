about: With supplementalGroupsPolicy Strict, the status shows the container's groups; a runtime that cannot do that has the pod rejected.
objects:
- kind: Pod
  spec:
    securityContext: {runAsUser: 1000, runAsGroup: 2000, supplementalGroups: [3000], supplementalGroupsPolicy: Strict}
    containers: [{}]
steps:
- wait: {.status: '~"reason":"SupplementalGroupsPolicyNotSupported"|"gid":2000,"supplementalGroups":\[2000,3000\],"uid":1000'}

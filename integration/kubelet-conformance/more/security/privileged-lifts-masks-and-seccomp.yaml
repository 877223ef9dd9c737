about: An ordinary container has masked and read-only system paths and few devices; a privileged one has none of these limits.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    securityContext: {seccompProfile: {type: RuntimeDefault}}
    containers:
    - {name: a, sh: &show "cat /proc/mounts; grep Seccomp: /proc/self/status; ls /dev; echo end"}
    - {name: b, sh: *show, securityContext: {privileged: true}}
steps:
- {logs: p -c a, match: [' /sys sysfs ro', ' /proc/sys proc ro', ' /proc/keys ', 'Seccomp:\t2', ^end$], not: ^kmsg$}
- {logs: p -c b, match: ['Seccomp:\t0', ^kmsg$, ^end$], not: [' /proc/sys ', ' /proc/keys ']}

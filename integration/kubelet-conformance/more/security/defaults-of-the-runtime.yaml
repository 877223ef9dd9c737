about: A container has a 64 MiB /dev/shm, umask 022, no low ports for other users, and a read-only resolver under a read-only root.
objects:
- kind: Pod
  spec:
    containers: [{securityContext: {runAsUser: 0, readOnlyRootFilesystem: true}}]
steps:
- ready: p
- {exec: df -k /dev/shm, match: ' 65536 '}
- {exec: "grep Umask /proc/1/status; stat -c %a /dev/termination-log", is: "Umask:\t0022\n666"}
- {exec: "! (echo >>/etc/resolv.conf) && ! (echo >>/etc/hostname)"}

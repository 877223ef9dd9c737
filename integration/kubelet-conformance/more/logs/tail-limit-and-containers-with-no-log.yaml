about: Logs can be cut by lines and bytes, outlive the pod's end, and are refused for a container that has not run.
objects:
- kind: Pod
  spec:
    restartPolicy: Never
    initContainers: [{name: i, sh: "seq 5; printf end; exit 1"}]
    containers: [{}]
steps:
- wait: {.status.phase: Failed}
- {logs: p -c i --tail=2, match: '\A(4\n)?5\nend\n?\Z'}
- {logs: p -c i --limit-bytes=3, is: "1\n2"}
- {logs: p -c i --tail=0, is: ""}
- {kubectl: logs p -c main, exit: 1, stderr: 'container "main" in pod "p" is waiting to start: PodInitializing'}
- {kubectl: logs p -c i --previous, exit: 1, stderr: 'previous terminated container "i" in pod "p" not found'}

about: A pod from kubectl run keeps running through a change of labels and a dry run, and kubectl replace changes its image.
objects:
- {kind: ConfigMap}
steps:
- kubectl: >-
    run p --image=localhost/busybox:test --image-pull-policy=Never --restart=Never
    --overrides='{"spec": {"terminationGracePeriodSeconds": 1}}' -- sleep 3600
- ready: p
- kubectl: label pod p colour=red
- {kubectl: get pods -l colour=red -o name, is: pod/p}
- kubectl: label pod p colour-
- kubectl: set image pod/p p=localhost:1/absent:1 --dry-run=server
- hold:
    .metadata.labels.colour: ""
    .spec.containers[0].image: localhost/busybox:test
    .status.containerStatuses[0].ready: true
  seconds: 2
- {kubectl: get pod p -o json, save: POD}
- {exec: "sed 's|\"localhost/busybox:test\"|\"localhost:1/absent:1\"|; /resourceVersion/d'", stdin: <<POD>>, save: CHANGED}
- {kubectl: replace -f -, stdin: <<CHANGED>>}
- wait: {".spec.containers[0].image": "localhost:1/absent:1"}
- {event: Killing, match: definition changed}
- delete: pod/p
- gone: pod/p

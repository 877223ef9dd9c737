about: A downward API volume, alone or projected, holds the pod's name with the mode asked for, requests, limits or the node's, and follows labels and annotations.
objects:
- kind: Pod
  metadata: {labels: {a: old}, annotations: {b: old}}
  spec:
    volumes:
    - name: a
      downwardAPI:
        items: &items
        - &name {path: name, fieldRef: {fieldPath: metadata.name}}
        - {<<: *name, path: private, mode: 0400}
        - {path: labels, fieldRef: {fieldPath: metadata.labels}}
        - {path: annotations, fieldRef: {fieldPath: metadata.annotations}}
        - {path: set/cpu-limit, resourceFieldRef: {containerName: main, resource: limits.cpu}}
        - {path: set/cpu-request, resourceFieldRef: {containerName: main, resource: requests.cpu}}
        - {path: set/memory-limit, resourceFieldRef: {containerName: main, resource: limits.memory}}
        - {path: set/memory-request, resourceFieldRef: {containerName: main, resource: requests.memory}}
        - {path: unset/cpu, resourceFieldRef: {containerName: unlimited, resource: limits.cpu, divisor: 1m}}
        - {path: unset/memory, resourceFieldRef: {containerName: unlimited, resource: limits.memory}}
    - {name: b, projected: {sources: [{downwardAPI: {items: *items}}]}}
    - {name: c, downwardAPI: {defaultMode: 0400, items: [*name]}}
    - {name: d, projected: {defaultMode: 0400, sources: [{downwardAPI: {items: [*name]}}]}}
    containers:
    - resources: {requests: {cpu: 25m, memory: 32Mi}, limits: {cpu: 1250m, memory: 64Mi}}
      volumeMounts: [{name: a, mountPath: /a}, {name: b, mountPath: /b}, {name: c, mountPath: /c}, {name: d, mountPath: /d}]
    - {name: unlimited}
steps:
- ready: p
- exec: echo `stat -L -c %a /[ab]/name /[ab]/private /[cd]/name` `cat /[a-d]/name`
  in: &main p -c main
  is: 644 644 400 400 400 400 pppp
- exec: for v in a b; do echo `grep -h . /$v/set/*`; done
  in: *main
  is: "2 1 67108864 33554432\n2 1 67108864 33554432"
- {kubectl: "get pod p -o jsonpath={.spec.nodeName}", save: NODE}
- {kubectl: "get node <<NODE>> -o jsonpath={.status.allocatable.cpu}", save: CPU}
- {kubectl: "get node <<NODE>> -o jsonpath={.status.allocatable.memory}", save: MEMORY}
- exec: |
    echo <<CPU>> | sed 's/[0-9]$/&000/; s/m//'
    echo $((`echo <<MEMORY>> | sed 's/Ki/*1024/; s/Mi/*1024*1024/; s/Gi/*1024*1024*1024/'`))
  in: *main
  save: ALLOCATABLE
- {exec: "grep -h . /[ab]/unset/*", in: *main, is: "<<ALLOCATABLE>>\n<<ALLOCATABLE>>"}
- patch: {metadata: {labels: {a: new}, annotations: {b: new}}}
- exec: grep -h '^[ab]=' /[ab]/labels /[ab]/annotations
  in: *main
  match: '\A(a="new"\n){2}(b="new"\n){2}\Z'
  retry: true
  timeout: 240

about: A variable can hold the pod's name, all of its node's addresses, and, where no limit is set, the node's allocatable memory.
objects:
- kind: Pod
  spec:
    containers:
    - env:
      - {name: NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
      - {name: HOSTS, valueFrom: {fieldRef: {fieldPath: status.hostIPs}}}
      - {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory}}}
steps:
- ready: p
- {kubectl: "get pod p -o jsonpath={.status.hostIPs[*].ip}", match: '^\d', save: HOSTS}
- {exec: "echo $NAME $HOSTS | tr , ' '", is: p <<HOSTS>>}
- {kubectl: "get pod p -o jsonpath={.spec.nodeName}", save: NODE}
- {kubectl: "get node <<NODE>> -o jsonpath={.status.allocatable.memory}", save: MEMORY}
- exec: "[ $MEMORY = $((`echo <<MEMORY>> | sed 's/Ki/*1024/; s/Mi/*1024*1024/; s/Gi/*1024*1024*1024/'`)) ]"

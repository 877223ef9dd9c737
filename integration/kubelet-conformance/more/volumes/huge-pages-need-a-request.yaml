about: An emptyDir of huge pages is a hugetlbfs of the size that the pod names, and is not mounted if it names none.
objects:
- kind: Pod
  spec:
    volumes: [{name: v, emptyDir: {medium: HugePages}}]
    containers:
    - resources: {limits: {memory: 64Mi, hugepages-2Mi: 0}}
      env: [{name: PAGES, valueFrom: {resourceFieldRef: {resource: limits.hugepages-2Mi}}}]
      volumeMounts: [{name: v, mountPath: /v}]
- kind: Pod
  metadata: {name: none}
  spec:
    volumes: [{name: v, emptyDir: {medium: HugePages-2Mi}}]
    containers: [{volumeMounts: [{name: v, mountPath: /v}]}]
steps:
- ready: p
- {exec: "echo $PAGES $(stat -c %a /v) $(grep ' /v ' /proc/mounts)", match: "^0 755 nodev /v hugetlbfs .*pagesize=2M"}
- {event: FailedMount, of: pod/none, match: there is no resource request for huge pages}
- {kubectl: "get nodes -o jsonpath={.items[0].status.capacity.hugepages-2Mi},{.items[0].status.allocatable.hugepages-2Mi}", match: '^\w+,\w+$'}

about: A PodDisruptionBudget counts ready pods and refuses an eviction until it is loosened; the evicted pod then stops.
objects:
- {apiVersion: policy/v1, kind: PodDisruptionBudget, spec: {minAvailable: 2, selector: {matchLabels: &app {app: a}}}}
- {kind: Pod, metadata: {labels: *app}, spec: {containers: [{}]}}
- {kind: Pod, metadata: {name: q, labels: *app}, spec: {containers: [{}]}}
steps:
- {wait: {.status.currentHealthy: 2, .status.disruptionsAllowed: 0}, of: pdb/p}
- kubectl: &evict create --raw /api/v1/namespaces/<<NS>>/pods/p/eviction -f -
  stdin: &eviction '{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "p"}}'
  exit: 1
  stderr: disruption budget
- {patch: {spec: {minAvailable: 1}}, of: pdb/p}
- {wait: {.status.disruptionsAllowed: 1}, of: pdb/p}
- {kubectl: *evict, stdin: *eviction}
- gone: pod/p
- {wait: {.status.currentHealthy: 1, .status.disruptionsAllowed: 0, .status.disruptedPods: ""}, of: pdb/p}

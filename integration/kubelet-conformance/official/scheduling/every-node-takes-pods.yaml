about: Every Node is Ready and schedulable, and has no taint.
objects:
- {kind: ConfigMap}
steps:
- wait:
    .items[*].status.conditions[?(@.type=="Ready")].status: ~^True( True)*$
    .items[*].spec.unschedulable: ""
    .items[*].spec.taints: ""
  of: nodes

about: Two running pods that own each other both go when one is deleted in the foreground.
objects:
- {kind: Pod, spec: {containers: [{}]}}
- {kind: Pod, metadata: {name: q}, spec: {containers: [{}]}}
steps:
- ready: [p, q]
- {kubectl: "get pod p -o jsonpath={.metadata.uid}", save: P}
- {kubectl: "get pod q -o jsonpath={.metadata.uid}", save: Q}
- patch: {metadata: {ownerReferences: [{apiVersion: v1, kind: Pod, name: q, uid: <<Q>>, blockOwnerDeletion: true}]}}
- patch: {metadata: {ownerReferences: [{apiVersion: v1, kind: Pod, name: p, uid: <<P>>, blockOwnerDeletion: true}]}}
  of: pod/q
- delete: pod/p --cascade=foreground
- gone: pods

about: The scheduler binds a claim of a WaitForFirstConsumer class to a matching volume, which keeps its own annotations.
objects:
- {apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: <<NS>>}, provisioner: kubernetes.io/no-provisioner, volumeBindingMode: WaitForFirstConsumer}
- kind: PersistentVolume
  metadata: {name: <<NS>>, annotations: {own: kept}}
  spec: {capacity: {storage: 1Mi}, accessModes: [ReadWriteOnce], storageClassName: <<NS>>, local: {path: <<TMP>>},
    nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}}}
- {kind: PersistentVolumeClaim, spec: {accessModes: [ReadWriteOnce], storageClassName: <<NS>>, resources: {requests: {storage: 1Mi}}}}
- {kind: Pod, spec: {volumes: [{name: d, persistentVolumeClaim: {claimName: p}}], containers: [{volumeMounts: [{name: d, mountPath: /d}]}]}}
steps:
- ready: p
- {wait: {.spec.claimRef.name: p, .status.phase: Bound, .metadata.annotations.own: kept}, of: pv/<<NS>>}
- delete: pv/<<NS>> storageclass/<<NS>>

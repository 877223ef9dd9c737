about: A pod waits while its RuntimeClass is gone or has an unknown handler, and starts once the class is created again with a good one.
objects:
- {kind: ConfigMap}
steps:
- {kubectl: "get namespace <<NS>> -o jsonpath={.metadata.uid}", save: UID}
- apply: {apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: <<NS>>, ownerReferences: [{apiVersion: v1, kind: Namespace, name: <<NS>>, uid: <<UID>>}]}, handler: nowhere}
- apply: {kind: Pod, spec: {runtimeClassName: <<NS>>, containers: [{}]}}
- {event: FailedCreatePodSandBox, match: nowhere}
- kubectl: delete runtimeclass <<NS>>
- {event: FailedCreatePodSandBox, match: 'runtimeclass.node.k8s.io "<<NS>>" not found'}
- apply: {apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: <<NS>>, ownerReferences: [{apiVersion: v1, kind: Namespace, name: <<NS>>, uid: <<UID>>}]}, handler: runc}
- ready: p

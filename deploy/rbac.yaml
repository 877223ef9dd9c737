# All that `mesolet scheduler --kubeconfig` may do, for the user mesolet-scheduler and the default
# --framework-name and --namespace. Each executor authenticates as its Node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: mesolet-scheduler
rules:
  # Patch: the task's ID on a pod that came with nodeName. Delete: finishing deletions, and preemption.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch, delete]}
  - {apiGroups: [""], resources: [pods/binding, pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [pods/status, nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  # Patch: binding the claims that wait for their first consumer.
  - {apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [list, watch, patch]}
  # For the Mesos StorageClass only.
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [create, delete]}
  # The nodes' certificates. These two signers issue certificates only for nodes.
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create, list, watch]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [patch]}
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    verbs: [approve]
    resourceNames:
      - kubernetes.io/kube-apiserver-client-kubelet
      - kubernetes.io/kubelet-serving
  # To check that nodes have the rights below.
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  # LoadBalancer Services. To do without these three, first run the scheduler with --load-balancers=false,
  # which needs them to remove its addresses from the Services.
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services/status], verbs: [patch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  # To record an event on a policy that is not applied.
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: mesolet-scheduler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: mesolet-scheduler}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: mesolet-scheduler}
---
# kube-proxy and the routes between nodes use the node's certificate, and read every Service, EndpointSlice and Node.
# With --run-proxy=false --install-routes=false, leave this out.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: mesolet-node-proxier
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-proxier"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
# The framework's ID, and the leader's Lease. RBAC cannot narrow `create` to one name.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mesolet-scheduler
  namespace: kube-system
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [mesolet], verbs: [get, update]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [mesolet], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mesolet-scheduler
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mesolet-scheduler}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: mesolet-scheduler}
---
# The Leases of Nodes that have no executor.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mesolet-scheduler
  namespace: kube-node-lease
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mesolet-scheduler
  namespace: kube-node-lease
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mesolet-scheduler}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: mesolet-scheduler}
---
# What the scheduler tells nodes about the network: the labels and named ports behind each pod address, and where Mesos
# is. Whoever can write ConfigMaps here can get past any NetworkPolicy.
apiVersion: v1
kind: Namespace
metadata:
  name: mesolet-network
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mesolet-scheduler
  namespace: mesolet-network
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, update, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mesolet-scheduler
  namespace: mesolet-network
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mesolet-scheduler}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: mesolet-scheduler}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mesolet-node-configmaps
  namespace: mesolet-network
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mesolet-node-configmaps
  namespace: mesolet-network
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mesolet-node-configmaps}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
# The labels of a namespace select it in a NetworkPolicy, and open Mesos's ports to its pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: mesolet-node-namespaces
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: mesolet-node-namespaces
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: mesolet-node-namespaces}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
# With --network-policy=false, --pod-network=cni or --network-plugin=runtime, leave these two out.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: mesolet-node-networkpolicies
rules:
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: mesolet-node-networkpolicies
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: mesolet-node-networkpolicies}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}

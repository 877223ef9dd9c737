# The scheduler as a Deployment on the control plane's nodes, beside kube-scheduler and a kube-proxy DaemonSet.
# Apply ../rbac.yaml too, and first change the two addresses in the ConfigMap.
apiVersion: v1
kind: ConfigMap
metadata: {name: mesolet-settings, namespace: kube-system}
data:
  scheduler.yaml: |
    master: mesos.example:5050
    kubeconfig: /etc/mesolet/kubeconfig
    scheduler-name: mesolet
    run-proxy: false
    kubelet:
      cluster-dns: [10.96.0.10]
  # Agents are given this server's address too, so it cannot be the ClusterIP of the Service `kubernetes`.
  kubeconfig: |
    apiVersion: v1
    kind: Config
    current-context: mesolet
    contexts: [{name: mesolet, context: {cluster: here, user: account}}]
    clusters:
      - name: here
        cluster:
          server: https://api.example:6443
          certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    users:
      - name: account
        user: {tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mesolet-scheduler, namespace: kube-system}
spec:
  # One leads, and the others stand by. Each needs a node of its own.
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: mesolet-scheduler}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mesolet-scheduler}
    spec:
      serviceAccountName: mesolet-scheduler
      priorityClassName: system-cluster-critical
      # It must not run on a Mesos agent, where only the scheduler itself could start it again.
      nodeSelector: {node-role.kubernetes.io/control-plane: ""}
      tolerations: [{key: node-role.kubernetes.io/control-plane, effect: NoSchedule}]
      # Agents fetch the executor from here before they have a route to any pod.
      hostNetwork: true
      containers:
        - name: scheduler
          image: localhost/mesolet:0.2.0
          args: [scheduler, --settings, /etc/mesolet/scheduler.yaml]
          ports: [{name: operator, containerPort: 10251}]
          # The probe uses /healthz because a standby fails /readyz.
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: operator, path: /healthz}
            timeoutSeconds: 15
            periodSeconds: 20
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/mesolet}
            - {name: plugins, mountPath: /opt/cni/bin, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: mesolet-settings}
        # The scheduler serves these CNI plugins to agents that have none.
        - name: plugins
          hostPath: {path: /opt/cni/bin}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: mesolet-scheduler, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: mesolet-scheduler-account}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: mesolet-scheduler}
subjects: [{kind: ServiceAccount, name: mesolet-scheduler, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: mesolet-scheduler-account, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mesolet-scheduler}
subjects: [{kind: ServiceAccount, name: mesolet-scheduler, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: mesolet-scheduler-account, namespace: kube-node-lease}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mesolet-scheduler}
subjects: [{kind: ServiceAccount, name: mesolet-scheduler, namespace: kube-system}]

# Traefik behind a LoadBalancer Service, with an Ingress for site.yaml: kubectl apply -f examples/cluster/ingress.yaml
# Then `kubectl get ingress` shows the addresses that serve the site on port 80.
apiVersion: v1
kind: Service
metadata:
  name: traefik
spec:
  type: LoadBalancer
  # Traefik sees each client's address, and only the agents that run it are listed.
  externalTrafficPolicy: Local
  selector: {app: traefik}
  ports: [{port: 80, targetPort: web}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: site
spec:
  rules:
    - http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: site, port: {number: 80}}}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: traefik
spec:
  selector:
    matchLabels: {app: traefik}
  template:
    metadata:
      labels: {app: traefik}
    spec:
      serviceAccountName: traefik
      containers:
        - name: traefik
          image: docker.io/library/traefik:v3.7
          command: [traefik]
          args:
            - --entrypoints.web.address=:8000
            - --ping.entrypoint=web
            - --accesslog
            - --global.checknewversion=false
            - --providers.kubernetesingress.ingressendpoint.publishedservice=default/traefik
          ports: [{name: web, containerPort: 8000}]
          readinessProbe: {httpGet: {port: web, path: /ping}, periodSeconds: 2}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: traefik
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: traefik
rules:
  - {apiGroups: [""], resources: [services, secrets, nodes], verbs: [get, list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [ingresses, ingressclasses], verbs: [get, list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [ingresses/status], verbs: [update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: traefik
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: traefik}
subjects:
  - {kind: ServiceAccount, name: traefik, namespace: default}

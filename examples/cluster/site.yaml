# A Deployment with a Service, for a cluster: kubectl apply -f examples/cluster/site.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: site
spec:
  replicas: 2
  selector:
    matchLabels: {app: site}
  template:
    metadata:
      labels: {app: site}
    spec:
      terminationGracePeriodSeconds: 2
      containers:
        - name: serve
          image: localhost/busybox:test
          command: [sh, -c, 'echo "Served by $(hostname)" >/tmp/index.html && exec httpd -f -p 8080 -h /tmp']
          ports: [{name: http, containerPort: 8080}]
          readinessProbe: {httpGet: {port: http}, periodSeconds: 2}
          resources:
            requests: {cpu: 100m, memory: 32Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: site
spec:
  type: NodePort
  selector: {app: site}
  ports: [{port: 80, targetPort: http, nodePort: 30080}]

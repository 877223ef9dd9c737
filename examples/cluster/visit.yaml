# Fetches the page of site.yaml by the Service's name, from inside the cluster.
apiVersion: batch/v1
kind: Job
metadata:
  name: visit
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: visit
          image: localhost/busybox:test
          command: [sh, -c, 'until timeout 5 wget -qO- http://site; do sleep 1; done']

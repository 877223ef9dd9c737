# mesolet run examples/hello.yaml
apiVersion: v1
kind: Pod
metadata:
  name: hello
spec:
  restartPolicy: Never
  containers:
    - name: hello
      image: localhost/busybox:test
      command: [sh, -c, 'echo "Hello from pod $POD at $POD_IP, run as a Mesos task."']
      env:
        - name: POD
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
      resources:
        requests: {cpu: 100m, memory: 32Mi}
        limits: {memory: 64Mi}

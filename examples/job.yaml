# A Job's pod template, with a ConfigMap from the same file. No API server is needed.
apiVersion: v1
kind: ConfigMap
metadata:
  name: words
data:
  list: |
    offer
    task
    pod
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sort
spec:
  template:
    spec:
      restartPolicy: Never
      volumes:
        - name: words
          configMap: {name: words}
      containers:
        - name: sort
          image: localhost/busybox:test
          command: [sort, /words/list]
          volumeMounts: [{name: words, mountPath: /words}]

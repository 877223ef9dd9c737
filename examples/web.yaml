# An init container writes a page, one container serves it, and another fetches it over localhost.
# Runs until Ctrl-C; meanwhile the page is on port 31080 of the agent.
apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  terminationGracePeriodSeconds: 2
  volumes:
    - name: site
      emptyDir: {}
  initContainers:
    - name: write
      image: localhost/busybox:test
      command: [sh, -c, 'echo "Served by a pod on Mesos." >/site/index.html']
      volumeMounts: [{name: site, mountPath: /site}]
  containers:
    - name: serve
      image: localhost/busybox:test
      command: [httpd, -f, -p, "8080", -h, /site]
      ports: [{containerPort: 8080, hostPort: 31080}]
      readinessProbe: {httpGet: {port: 8080}, periodSeconds: 2}
      volumeMounts: [{name: site, mountPath: /site, readOnly: true}]
    - name: fetch
      image: localhost/busybox:test
      command: [sh, -c, 'while sleep 2; do wget -qO- http://127.0.0.1:8080/; done']

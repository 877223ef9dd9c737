about: A pod with only an IPv4 address still has ::1, which its hosts file gives for localhost.
objects:
- kind: Pod
  spec:
    containers: [{sh: "echo here >/tmp/index.html; exec httpd -f -p '[::1]:8080' -h /tmp"}]
steps:
- ready: p
- {exec: "timeout 5 wget -qO- http://[::1]:8080/", retry: true, is: here}

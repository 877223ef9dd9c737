about: With fsGroup a user reads a Secret of mode 0440, alone or projected, and it is not the Secret of that name in another namespace.
objects:
- {kind: Secret, stringData: {k: mine}}
steps:
- kubectl: create namespace <<NS>>-other
- kubectl: create secret generic p -n <<NS>>-other --from-literal=k=theirs --from-literal=extra=theirs
- apply:
    kind: Pod
    spec:
      securityContext: {runAsUser: 1000, fsGroup: 1001}
      volumes:
      - {name: a, secret: {secretName: p, defaultMode: 0440}}
      - {name: b, projected: {defaultMode: 0440, sources: [{secret: {name: p}}]}}
      containers: [{volumeMounts: [{name: a, mountPath: /a}, {name: b, mountPath: /b}]}]
- ready: p
- exec: for f in /a/* /b/*; do echo $f `cat $f` `stat -L -c '%a %g' $f`; done
  is: "/a/k mine 440 1001\n/b/k mine 440 1001"
cleanup: [delete namespace <<NS>>-other --wait=false]

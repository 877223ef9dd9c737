about: An emptyDir on disk or in memory is open to all; root and another user each make files of modes 0644, 0666 and 0777, which both see.
objects:
- kind: Pod
  spec:
    volumes: [{name: disk, emptyDir: {}}, {name: memory, emptyDir: {medium: Memory}}]
    containers:
    - {name: root, volumeMounts: &mounts [{name: disk, mountPath: /disk}, {name: memory, mountPath: /memory}]}
    - {name: user, securityContext: {runAsUser: 1001}, volumeMounts: *mounts}
steps:
- ready: p
- {exec: stat -c %a /disk /memory; stat -f -c %T /memory, in: p -c user, is: "777\n1777\ntmpfs"}
- &make
  exec: |
    umask 0
    for v in /disk /memory; do
      for mode in 644 666 777; do f=$v/`id -u`-$mode; echo text >$f; chmod $mode $f; echo `stat -c %a $f` `cat $f`; done
    done
  in: p -c root
  match: '\A(644 text\n666 text\n777 text\n){2}\Z'
- {<<: *make, in: p -c user}
- {exec: cat /disk/* /memory/* | grep -c text, in: p -c user, is: 12}

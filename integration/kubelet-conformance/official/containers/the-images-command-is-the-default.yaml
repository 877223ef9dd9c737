about: With neither command nor args the image's command runs; args replace it, and a command alone gets none of it.
objects:
- kind: Pod
  spec:
    containers:
    - {name: neither, args: [], stdin: true}
    - {name: args, args: [sleep, "1111"]}
    - {name: command, command: [sleep, "2222"]}
    - {name: both, command: [sleep], args: ["3333"]}
steps:
- ready: p
- {exec: &show xargs -0 </proc/1/cmdline, in: p -c neither, is: sh}
- {exec: *show, in: p -c args, is: sleep 1111}
- {exec: *show, in: p -c command, is: sleep 2222}
- {exec: *show, in: p -c both, is: sleep 3333}

# Start it with ./stack, which makes the image and sets the variables. README.md describes the services.

x-debian: &debian
  image: localhost/mesolet-stack:${STACK_TAG:?run ./stack}
  entrypoint: [/bin/sh]
  init: true
  restart: on-failure
  environment:
    NET: ${STACK_NET}
    REAL: ${MESOS_IMAGE:-}
    PATH: /programs:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
  volumes:
    - &roles ./roles:/roles:ro
    - &programs ${STACK_DIR}/programs:/programs:ro
    - keys:/keys:ro

x-after-keys: &after-keys
  <<: *debian
  depends_on: {keys: {condition: service_completed_successfully}}

x-after-objects: &after-objects
  <<: *debian
  depends_on: {objects: {condition: service_completed_successfully}}

x-master: &master
  <<: *debian
  image: ${STACK_MESOS_IMAGE}
  user: root
  command: [/roles/master]
  volumes: [*roles, *programs, /var/lib/mesos]
  depends_on: [zookeeper]

# Not `privileged`, which Docker 20.10 cannot start on a machine that lacks any one capability.
x-machine: &machine
  <<: *debian
  cap_add: [NET_ADMIN, SYS_ADMIN, SYS_PTRACE]
  security_opt: ["apparmor:unconfined", "seccomp:unconfined"]

x-runtime: &runtime
  <<: *machine
  command: [/roles/runtime]

x-agent: &agent
  <<: *machine
  image: ${STACK_MESOS_IMAGE}
  user: root
  command: [/roles/agent]
  # The first process of its PID namespace is the runtime's.
  init: false

services:
  zookeeper:
    <<: *debian
    command: [/roles/zookeeper]
    volumes: [*roles, /var/lib/zookeeper]
    networks: {default: {ipv4_address: "${STACK_NET}.10"}}

  master-1:
    <<: *master
    hostname: master-1
    networks: {default: {ipv4_address: "${STACK_NET}.11"}}
  # The local Mesos has only one master.
  master-2:
    <<: *master
    profiles: [quorum]
    hostname: master-2
    networks: {default: {ipv4_address: "${STACK_NET}.12"}}
  master-3:
    <<: *master
    profiles: [quorum]
    hostname: master-3
    networks: {default: {ipv4_address: "${STACK_NET}.13"}}

  # A machine is two containers with one network and one set of processes. An executor starts in the agent's and joins
  # the mounts of the runtime's, so MESOS_IMAGE needs nothing but Mesos.
  runtime-1:
    <<: *runtime
    hostname: agent-1
    volumes: [*roles, *programs, "socket-1:/run/runtime", "mesos-1:/var/lib/mesos", /var/lib/docker, /var/lib/kubelet]
    networks: {default: {ipv4_address: "${STACK_NET}.21"}}
  agent-1:
    <<: *agent
    network_mode: service:runtime-1
    pid: service:runtime-1
    volumes: [*roles, *programs, "socket-1:/run/runtime", "mesos-1:/var/lib/mesos"]
  runtime-2:
    <<: *runtime
    hostname: agent-2
    volumes: [*roles, *programs, "socket-2:/run/runtime", "mesos-2:/var/lib/mesos", /var/lib/docker, /var/lib/kubelet]
    networks: {default: {ipv4_address: "${STACK_NET}.22"}}
  agent-2:
    <<: *agent
    network_mode: service:runtime-2
    pid: service:runtime-2
    volumes: [*roles, *programs, "socket-2:/run/runtime", "mesos-2:/var/lib/mesos"]

  keys:
    <<: *debian
    command: [/roles/keys]
    restart: "no"
    network_mode: none
    volumes: [*roles, "keys:/keys"]
  etcd:
    <<: *debian
    command: [/roles/etcd]
    volumes: [*roles, /var/lib/etcd]
    networks: {default: {ipv4_address: "${STACK_NET}.30"}}
  kube-apiserver:
    <<: *after-keys
    command: [/roles/kube-apiserver]
    networks: {default: {ipv4_address: "${STACK_NET}.31"}}
  objects:
    <<: *after-keys
    command: [/roles/objects]
    restart: "no"
    volumes: [*roles, *programs, "keys:/keys:ro", "../../deploy/rbac.yaml:/rbac.yaml:ro"]
    network_mode: service:kube-apiserver
  kube-controller-manager:
    <<: *after-objects
    command: [/roles/kube-controller-manager]
    networks: {default: {ipv4_address: "${STACK_NET}.32"}}
  coredns:
    <<: *after-objects
    command: [/roles/coredns]
    networks: {default: {ipv4_address: "${STACK_NET}.33"}}

  scheduler-1:
    <<: *after-objects
    command: [/roles/scheduler]
    hostname: scheduler-1
    networks: {default: {ipv4_address: "${STACK_NET}.41"}}
  scheduler-2:
    <<: *after-objects
    command: [/roles/scheduler]
    hostname: scheduler-2
    networks: {default: {ipv4_address: "${STACK_NET}.42"}}

networks:
  default:
    ipam:
      config: [{subnet: "${STACK_NET}.0/24"}]

volumes:
  keys:
  mesos-1:
  mesos-2:
  socket-1:
  socket-2:

#!/usr/bin/env bash
# Takes the command line of `mesolet local master` or `mesolet local agent`, and runs Apache Mesos instead.
# `local execute` runs mesos-execute. The script's folder holds `settings`, the keys, and any ACLs.
# The profile's flags are set as MESOS_* variables, so a flag that is handed on overrides them.
# shellcheck disable=SC2034
set -euo pipefail
here=$(dirname "$0") part=$2
shift 2
prefix='' profile='' cgroup_root='' secure='' zookeeper=$(<"$here/zookeeper")
# shellcheck source=/dev/null
source "$here/settings"
[[ $profile != secure && $profile != hardened ]] || secure=true

if [[ $secure ]]; then
  export LIBPROCESS_SSL_ENABLED=true LIBPROCESS_SSL_CA_FILE=$here/ca.crt
  export LIBPROCESS_SSL_CERT_FILE=$here/peer.crt LIBPROCESS_SSL_KEY_FILE=$here/peer.key
  # No cipher of Mesos's default list is one that mesolet has.
  [[ ${STOCK_CIPHERS-} ]] || export LIBPROCESS_SSL_CIPHERS=ECDHE+AESGCM
fi
[[ $part != execute ]] || exec "$prefix/bin/mesos-execute" "$@"

flags=() credential=agent.json for_executors=${MESOLET_EXECUTOR_ENVIRONMENT_VARIABLES-'{}'}
# The conformance cases look at all that an executor gets.
[[ $profile != open ]] || for_executors='{}'
while (($#)); do
  if [[ $1 == *=* ]]; then
    name=${1%%=*} value=${1#*=}
  elif [[ ${2---} == --* ]]; then
    name=$1 value=true
  else
    name=$1 value=$2 && shift
  fi
  shift
  name=${name#--}
  case $name in
  dir) MESOS_WORK_DIR=$(realpath -m "$value") ;;
  listen) MESOS_IP=${value%:*} MESOS_PORT=${value##*:} ;;
  executor-environment-variables) for_executors=$value ;;
  executor-reregistration-timeout) [[ $profile == as-installed ]] || flags+=("--${name//-/_}=$value") ;;
  resources)
    flags+=("--resources=$value")
    # A master takes an agent with a static reservation only if its principal may reserve for that role and for `*`,
    # which the shipped ACLs do not allow `mesos-agent`.
    [[ $profile != hardened || $value != *\(* ]] || credential=tester.json
    ;;
  log-level) [[ $value != trace ]] || export GLOG_v=2 ;;
  master) [[ $value != zk://* ]] || zookeeper=$value ;;
  *) flags+=("--${name//-/_}=$value") ;;
  esac
done
export MESOS_WORK_DIR MESOS_IP MESOS_PORT
set -a

if [[ $secure ]]; then
  # An agent passes none of its own variables on.
  for name in "${!LIBPROCESS_SSL_@}"; do
    [[ $for_executors == '{}' ]] && comma='' || comma=,
    for_executors="${for_executors%\}}$comma\"$name\":\"${!name}\"}"
  done
  LIBPROCESS_SSL_VERIFY_SERVER_CERT=true LIBPROCESS_SSL_REQUIRE_CLIENT_CERT=true
  LIBPROCESS_SSL_HOSTNAME_VALIDATION_SCHEME=openssl LIBPROCESS_SSL_VERIFY_IPADD=true
  MESOS_AUTHENTICATE_HTTP_READONLY=true MESOS_AUTHENTICATE_HTTP_READWRITE=true
  [[ ! -e $here/acls.json ]] || MESOS_ACLS=file://$here/acls.json
fi

if [[ $part == master ]]; then
  MESOS_ZK=$zookeeper MESOS_QUORUM=1 MESOS_HOSTNAME_LOOKUP=false
  if [[ $secure ]]; then
    MESOS_CREDENTIALS=$here/master-users.json MESOS_AUTHENTICATE_AGENTS=true MESOS_AUTHENTICATE_FRAMEWORKS=true
    MESOS_AUTHENTICATE_HTTP_FRAMEWORKS=true MESOS_HTTP_FRAMEWORK_AUTHENTICATORS=basic
  fi
  exec "$prefix/sbin/mesos-master" "${flags[@]}"
fi

MESOS_MASTER=$zookeeper MESOS_LAUNCHER_DIR=$prefix/libexec/mesos MESOS_SYSTEMD_ENABLE_SUPPORT=false
MESOS_RUNTIME_DIR=/run/mesos/$MESOS_PORT MESOS_FETCHER_CACHE_DIR=$MESOS_WORK_DIR/fetched
MESOS_DOCKER_STORE_DIR=$MESOS_WORK_DIR/store MESOS_EXECUTOR_ENVIRONMENT_VARIABLES=$for_executors
MESOS_CGROUPS_ROOT=${cgroup_root#/}/mesos-$MESOS_IP-$MESOS_PORT MESOS_HOSTNAME=$HOSTNAME
[[ $profile == as-installed ]] || MESOS_ISOLATION=cgroups/cpu,cgroups/mem
# With TLS mesolet dials an agent by its name, which --hostname may make that of another of the machine's addresses.
if [[ $MESOS_IP == 127.* ]]; then MESOS_HOSTNAME=localhost MESOS_ADVERTISE_IP=$MESOS_IP MESOS_IP=0.0.0.0; fi
if [[ $secure ]]; then
  MESOS_ISOLATION+=,filesystem/linux,namespaces/pid
  MESOS_CREDENTIAL=$here/$credential MESOS_HTTP_CREDENTIALS=$here/agent-users.json
  MESOS_AUTHENTICATE_HTTP_EXECUTORS=true MESOS_JWT_SECRET_KEY=$here/secret
fi
if [[ $profile == hardened ]]; then
  MESOS_ISOLATION+=,disk/du MESOS_CGROUPS_ENABLE_CFS=true
  # That isolator needs the freezer of cgroup v1, and no agent starts with it on v2.
  [[ -e /sys/fs/cgroup/cgroup.controllers ]] || MESOS_ISOLATION+=,network/ports
  # The default intervals, 15 s and 30 s, are longer than most tests.
  MESOS_ENFORCE_CONTAINER_DISK_QUOTA=true MESOS_CONTAINER_DISK_WATCH_INTERVAL=1secs
  MESOS_ENFORCE_CONTAINER_PORTS=true MESOS_CONTAINER_PORTS_WATCH_INTERVAL=1secs
fi
if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
  mkdir -p "/sys/fs/cgroup/$MESOS_CGROUPS_ROOT"
  # Mesos enables controllers only below its own root.
  for cgroup in "" "$cgroup_root" "/$MESOS_CGROUPS_ROOT"; do
    echo +cpu +memory >"/sys/fs/cgroup$cgroup/cgroup.subtree_control"
  done
elif mountpoint -q /sys/fs/cgroup/unified; then
  # Mesos refuses a host with both versions. Only the agent's own mounts lose the empty one.
  exec unshare --mount --propagation slave sh -c 'umount /sys/fs/cgroup/unified && exec "$@"' sh \
    "$prefix/sbin/mesos-agent" "${flags[@]}"
fi
exec "$prefix/sbin/mesos-agent" "${flags[@]}"

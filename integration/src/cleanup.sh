#!/usr/bin/env bash
# Removes one test machine when standard input closes, as it does however the test ends.
# Standard output is the machine's mount namespace, or /dev/null if it has none.
directory=$1 root=$2 test_pid=$3
[[ $directory == /*/mesolet-test-* && $root == /mesolet[-_]test[-_]* ]] || exit 2
shopt -s nullglob
trap '' INT TERM HUP
read -r

members() {
  local process
  if ! [[ /proc/$$/ns/mnt -ef /proc/$$/fd/1 ]]; then
    for process in /proc/[0-9]*; do
      if [[ $process/ns/mnt -ef /proc/$$/fd/1 ]]; then echo "${process#/proc/}"; fi
    done
  fi
  grep -lsxzF "MESOLET_CGROUP_ROOT=$root" /proc/[0-9]*/environ | cut -d/ -f3
  in_cgroups -name cgroup.procs -exec cat {} +
}

# Version 2 has one hierarchy, and version 1 several.
in_cgroups() { find "/sys/fs/cgroup$root" /sys/fs/cgroup/*"$root" "$@" 2>/dev/null; }

for _ in {1..200}; do
  mapfile -t pids < <(members | grep -vxE "0|1|$test_pid")
  if ((${#pids[@]})); then
    kill -KILL "${pids[@]}" 2>/dev/null
    for state in $(in_cgroups -name freezer.state); do echo THAWED >"$state"; done 2>/dev/null
  else
    if [[ $root == *.slice ]]; then systemctl stop "${root#/}" >&2; fi
    in_cgroups -depth -type d -delete
    [[ $(in_cgroups -maxdepth 0) ]] || break
  fi
  sleep 0.02
done
exec >/dev/null
rm -rf --one-file-system "$directory" && [[ ${#pids[@]} == 0 && -z $(in_cgroups -maxdepth 0) ]]

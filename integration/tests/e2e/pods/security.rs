//! Who a container runs as, and what it may do and see.

use std::fs;

use mesolet_integration::{Machine, on_both_runtimes};
use serde_json::json;

use super::site::Site;

on_both_runtimes!(security_contexts_reach_the_process, namespaces_are_shared_only_as_asked);

fn security_contexts_reach_the_process(machine: &Machine) {
    let site = Site::start(machine, &[]);
    let rule = json!({"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"});
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
    machine.write("/var/lib/kubelet/seccomp/no-mkdir.json", profile.to_string());
    let local = |file| json!({"type": "Localhost", "localhostProfile": file});
    let show = "echo $(id -u) $(id -G) $(grep -E '^(CapEff|CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2)";
    let sysctls = "cat /proc/sys/kernel/shm_rmid_forced /proc/sys/net/ipv4/ip_local_port_range";
    site.run(
        "strict",
        json!({
            "restartPolicy": "Never",
            "securityContext": {
                "runAsUser": 1000, "runAsGroup": 2000, "supplementalGroups": [3000], "runAsNonRoot": true,
                "seccompProfile": {"type": "RuntimeDefault"},
                "sysctls": [{"name": "kernel.shm_rmid_forced", "value": "1"},
                            {"name": "net/ipv4/ip_local_port_range", "value": "40000 40999"}],
            },
            "containers": [
                {"name": "inherits", "sh": format!("{show}; echo $({sysctls})"), "securityContext": {
                    "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]}}},
                {"name": "own", "sh": format!("{show}; mkdir /t/dir 2>&1"),
                 "securityContext": {"runAsUser": 65534, "seccompProfile": local("no-mkdir.json")}},
                {"name": "root", "securityContext": {"runAsUser": 0}},
                {"name": "no-profile", "securityContext": {"seccompProfile": local("absent.json")}},
            ],
        }),
    );
    let writes = "touch /f /t/f /dev/shm/f 2>&1; pwd; wc -c </proc/keys; grep -c ' /proc/sys proc ro' /proc/mounts";
    site.run("plain", json!({"restartPolicy": "Never", "containers": [
        {"name": "default", "sh": format!("{show}; cat /proc/self/oom_score_adj")},
        {"name": "read-only", "sh": format!("{show}; {writes}"), "workingDir": "/made/up", "securityContext": {
            "runAsGroup": 2345, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["CHOWN"], "add": ["NET_ADMIN"]}}},
        {"name": "nobody", "sh": "id -g", "securityContext": {"runAsUser": 65534}},
        {"name": "image-root", "securityContext": {"runAsNonRoot": true}},
    ]}));
    let spelt = |name: &str, add: &[&str], drop: &[&str]| {
        let capabilities = json!({"add": add, "drop": drop});
        json!({"name": name, "sh": "grep CapEff /proc/self/status | cut -f2", "securityContext": {"capabilities": capabilities}})
    };
    site.run(
        "spelt",
        json!({"restartPolicy": "Never", "containers": [
            spelt("prefixed", &["CAP_NET_ADMIN", "cap_sys_admin", "CAP_ALL", "kill"], &["all"]),
            spelt("all-both", &["ALL", "CHOWN", "KILL"], &["ALL", "kill"]),
            spelt("dropped", &[], &["CAP_CHOWN", "dac_override"]),
        ]}),
    );

    let granted = ["prefixed", "all-both", "dropped"].map(|container| site.output("spelt", container));
    assert_eq!(granted, ["0000000000000020", "0000000000000001", "00000000a80425f8"]);
    site.wait_for_event("spelt", "Warning IgnoredField: spec.containers[0].securityContext.capabilities.add: ");
    assert_eq!(
        site.output("strict", "inherits"),
        "1000 2000 3000 0000000000000000 0000000000000400 1 2\n1 40000 40999"
    );
    assert_eq!(
        site.output("strict", "own"),
        "65534 2000 3000 0000000000000000 00000000a80425fb 0 2\n\
         mkdir: can't create directory '/t/dir': Operation not permitted"
    );
    site.expect_waiting("strict", "root", "CreateContainerConfigError", "runAsUser breaks non-root policy");
    site.expect_waiting("strict", "no-profile", "CreateContainerError", "absent.json");

    assert_eq!(site.output("plain", "default"), "0 0 00000000a80425fb 00000000a80425fb 0 0\n1000");
    assert_eq!(
        site.output("plain", "read-only"),
        "0 2345 00000000a80435fa 00000000a80435fa 0 0\ntouch: /f: Read-only file system\n/made/up\n0\n1"
    );
    assert_eq!(site.output("plain", "nobody"), "65534");
    site.expect_waiting("plain", "image-root", "CreateContainerConfigError", "image will run as root");
}

fn namespaces_are_shared_only_as_asked(machine: &Machine) {
    let site = Site::start(machine, &[]);
    let show = "for kind in pid ipc net; do readlink /proc/self/ns/$kind; done";
    let pair = json!([{"name": "a", "sh": format!("{show} >/t/a; exec sleep 3600"), "resources": {"requests": {"memory": "64Mi"}}},
                      {"name": "b", "sh": format!("{show} >/t/b; exec sleep 3600")}]);
    site.run("apart", json!({"containers": pair}));
    site.run("together", json!({"shareProcessNamespace": true, "containers": pair}));
    site.run("host", json!({"hostPID": true, "hostIPC": true, "hostNetwork": true, "containers": [pair[0]]}));

    let of = |pod, container| {
        mesolet_integration::wait_for("three namespaces", || {
            <[String; 3]>::try_from(Vec::from_iter(site.read(pod, container).split(' ').map(str::to_owned)))
        })
    };
    let host = ["pid", "ipc", "net"]
        .map(|kind| fs::read_link(format!("/proc/thread-self/ns/{kind}")).unwrap().display().to_string());
    let shared = |one: [String; 3], other: &[String; 3]| [0, 1, 2].map(|kind| one[kind] == other[kind]);
    assert_eq!(shared(of("apart", "a"), &of("apart", "b")), [false, true, true]);
    assert_eq!(of("together", "a"), of("together", "b"));
    assert_eq!(shared(of("apart", "a"), &host), [false; 3]);
    assert_eq!(shared(of("together", "a"), &host), [false; 3]);
    assert_eq!(of("host", "a"), host);

    site.expect("apart", json!({"qosClass": "Burstable"}));
    let score: i32 = site.exec("apart", "a", "cat /proc/1/oom_score_adj").parse().unwrap();
    assert!((900..1000).contains(&score), "{score}");
    // With no PID namespace of its own to end with it, a container's processes must be hunted down.
    site.remove("host");
}

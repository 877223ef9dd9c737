//! Who a container runs as, and what it may do and see.

use std::fs;

use mesolet_integration::{Machine, on_both_runtimes};
use serde_json::json;

use super::fixture::KubeletFixture;

on_both_runtimes!(security_contexts_reach_the_process, namespaces_are_shared_only_as_asked);

fn security_contexts_reach_the_process(machine: &Machine) {
    let kubelet = KubeletFixture::start(machine, &[]);
    let rule = json!({"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"});
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
    machine.write("/var/lib/kubelet/seccomp/no-mkdir.json", profile.to_string());
    let local = |file| json!({"type": "Localhost", "localhostProfile": file});
    let show = "echo $(id -u) $(id -G) $(grep -E '^(CapEff|CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2)";
    let sysctls = "cat /proc/sys/kernel/shm_rmid_forced /proc/sys/net/ipv4/ip_local_port_range";
    kubelet.run(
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
    kubelet.run("plain", json!({"restartPolicy": "Never", "containers": [
        {"name": "default", "sh": format!("{show}; cat /proc/self/oom_score_adj")},
        {"name": "read-only", "sh": format!("{show}; {writes}"), "workingDir": "/made/up", "securityContext": {
            "runAsGroup": 2345, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["CHOWN"], "add": ["NET_ADMIN"]}}},
        {"name": "nobody", "sh": "id -g", "securityContext": {"runAsUser": 65534}},
        {"name": "image-root", "securityContext": {"runAsNonRoot": true}},
    ]}));
    let with_capabilities = |name: &str, add: &[&str], drop: &[&str]| {
        let capabilities = json!({"add": add, "drop": drop});
        json!({"name": name, "sh": "grep CapEff /proc/self/status | cut -f2", "securityContext": {"capabilities": capabilities}})
    };
    kubelet.run(
        "spellings",
        json!({"restartPolicy": "Never", "containers": [
            with_capabilities("prefixed", &["CAP_NET_ADMIN", "cap_sys_admin", "CAP_ALL", "kill"], &["all"]),
            with_capabilities("all-both", &["ALL", "CHOWN", "KILL"], &["ALL", "kill"]),
            with_capabilities("dropped", &[], &["CAP_CHOWN", "dac_override"]),
        ]}),
    );

    machine.check("capability names are read as upstream reads them", || {
        let granted = ["prefixed", "all-both", "dropped"].map(|container| kubelet.output("spellings", container));
        assert_eq!(granted, ["0000000000000020", "0000000000000001", "00000000a80425f8"]);
        kubelet
            .wait_for_event("spellings", "Warning IgnoredField: spec.containers[0].securityContext.capabilities.add: ");
    });
    machine.check("a container inherits the pod's user, groups, seccomp profile and sysctls", || {
        assert_eq!(
            kubelet.output("strict", "inherits"),
            "1000 2000 3000 0000000000000000 0000000000000400 1 2\n1 40000 40999"
        );
    });
    machine.check("a container's own user and seccomp profile win", || {
        assert_eq!(
            kubelet.output("strict", "own"),
            "65534 2000 3000 0000000000000000 00000000a80425fb 0 2\n\
             mkdir: can't create directory '/t/dir': Operation not permitted"
        );
    });
    machine.check("runAsNonRoot refuses user 0", || {
        kubelet.expect_waiting("strict", "root", "CreateContainerConfigError", "runAsUser breaks non-root policy");
    });
    machine.check("a missing seccomp profile is named", || {
        kubelet.expect_waiting("strict", "no-profile", "CreateContainerError", "absent.json");
    });

    machine.check("the default is root with the runtime's capabilities", || {
        assert_eq!(kubelet.output("plain", "default"), "0 0 00000000a80425fb 00000000a80425fb 0 0\n1000");
    });
    machine.check("a read-only root, a group and changed capabilities apply", || {
        assert_eq!(
            kubelet.output("plain", "read-only"),
            "0 2345 00000000a80435fa 00000000a80435fa 0 0\ntouch: /f: Read-only file system\n/made/up\n0\n1"
        );
    });
    machine.check("a user gets its group from the image", || {
        assert_eq!(kubelet.output("plain", "nobody"), "65534");
    });
    machine.check("runAsNonRoot refuses an image that runs as root", || {
        kubelet.expect_waiting("plain", "image-root", "CreateContainerConfigError", "image will run as root");
    });
}

fn namespaces_are_shared_only_as_asked(machine: &Machine) {
    let kubelet = KubeletFixture::start(machine, &[]);
    let show = "for kind in pid ipc net; do readlink /proc/self/ns/$kind; done";
    let pair = json!([{"name": "a", "sh": format!("{show} >/t/a; exec sleep 3600"), "resources": {"requests": {"memory": "64Mi"}}},
                      {"name": "b", "sh": format!("{show} >/t/b; exec sleep 3600")}]);
    kubelet.run("apart", json!({"containers": pair}));
    kubelet.run("together", json!({"shareProcessNamespace": true, "containers": pair}));
    kubelet.run("host", json!({"hostPID": true, "hostIPC": true, "hostNetwork": true, "containers": [pair[0]]}));

    let of = |pod, container| {
        mesolet_integration::wait_for("three namespaces", || {
            <[String; 3]>::try_from(Vec::from_iter(kubelet.read(pod, container).split(' ').map(str::to_owned)))
        })
    };
    let host = ["pid", "ipc", "net"]
        .map(|kind| fs::read_link(format!("/proc/thread-self/ns/{kind}")).unwrap().display().to_string());
    let shared = |one: [String; 3], other: &[String; 3]| [0, 1, 2].map(|kind| one[kind] == other[kind]);
    machine.check("containers share IPC and the network, but not process IDs", || {
        assert_eq!(shared(of("apart", "a"), &of("apart", "b")), [false, true, true]);
    });
    machine.check("shareProcessNamespace shares process IDs too", || {
        assert_eq!(of("together", "a"), of("together", "b"));
    });
    machine.check("only a pod that asks shares the host's namespaces", || {
        assert_eq!(shared(of("apart", "a"), &host), [false; 3]);
        assert_eq!(shared(of("together", "a"), &host), [false; 3]);
        assert_eq!(of("host", "a"), host);
    });

    machine.check("a burstable container's OOM score follows its request", || {
        kubelet.expect("apart", json!({"qosClass": "Burstable"}));
        let score: i32 = kubelet.exec("apart", "a", "cat /proc/1/oom_score_adj").parse().unwrap();
        assert!((900..1000).contains(&score), "{score}");
    });
    machine.check("a pod in the host's PID namespace can be removed", || {
        // With no PID namespace of its own, a container's other processes do not die with its first one.
        kubelet.remove("host");
    });
}

//! Pods that the node refuses, and the flags that decide it.

use std::fs;
use std::net::TcpListener;

use mesolet_integration::{Machine, on_both_runtimes};
use serde_json::json;

use super::fixture::KubeletFixture;
use super::servers;

on_both_runtimes!(a_refused_pod_has_the_reason_in_its_status, the_node_runs_no_more_pods_than_its_limits);

const FROM_URL: &str = r#"
{apiVersion: v1, kind: Pod, metadata: {name: from-url}, spec: {hostIPC: true, containers: [{name: m, image: 'localhost:1/absent'}]}}
"#;

fn a_refused_pod_has_the_reason_in_its_status(machine: &Machine) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("--manifest-url=http://{}/", listener.local_addr().unwrap());
    let _source = servers::manifests(listener, FROM_URL);
    let flags = ["--host-network-sources=", "--host-pid-sources=http,etcd", "--allowed-unsafe-sysctls=net.core.*"];
    let kubelet = KubeletFixture::start(machine, &[&flags[..], &[&url, "--oom-score-adj=250"]].concat());
    let sysctl = |name| json!({"sysctls": [{"name": name, "value": "777"}]});
    let disk = json!([{"name": "v", "gcePersistentDisk": {"pdName": "disk"}}]);
    let refused = [
        (
            "privileged",
            json!({"containers": [{"securityContext": {"privileged": true}}]}),
            "Forbidden",
            "--allow-privileged",
        ),
        ("network", json!({"hostNetwork": true, "containers": [{}]}), "Forbidden", "--host-network-sources"),
        ("pid", json!({"hostPID": true, "containers": [{}]}), "Forbidden", "--host-pid-sources"),
        (
            "sysctl",
            json!({"securityContext": sysctl("kernel.msgmax"), "containers": [{}]}),
            "SysctlForbidden",
            "kernel.msgmax",
        ),
        ("large", json!({"containers": [{"resources": {"requests": {"cpu": "9999"}}}]}), "OutOfcpu", "9999000"),
        ("disk", json!({"volumes": disk, "containers": [{}]}), "UnsupportedField", "gcePersistentDisk"),
    ];
    refused.iter().for_each(|(name, spec, ..)| kubelet.run(name, spec.clone()));
    kubelet.run(
        "fine",
        json!({
            "hostIPC": true, "restartPolicy": "Never", "securityContext": sysctl("net.core.somaxconn"),
            "containers": [{"sh": "cat /proc/sys/net/core/somaxconn"}],
        }),
    );

    let from_url = ("from-url", json!(null), "Forbidden", "--host-ipc-sources");
    for (name, _, reason, cause) in refused.into_iter().chain([from_url]) {
        machine.check(&format!("the pod {name} is refused as {reason}"), || {
            kubelet.expect(name, json!({"phase": "Failed", "reason": reason, "message": format!("~{cause}")}));
            kubelet.wait_for_event(name, &format!("Warning {reason}: "));
        });
    }
    machine.check("only the pod that the flags allow gets containers", || {
        assert_eq!(kubelet.output("fine", "main"), "777");
        assert!(machine.containers().iter().all(|container| container.pod == "fine-node1"));
    });
    machine.check("the kubelet sets its own OOM score", || {
        assert_eq!(fs::read_to_string(format!("/proc/{}/oom_score_adj", kubelet.process().pid())).unwrap(), "250\n");
    });
}

fn the_node_runs_no_more_pods_than_its_limits(machine: &Machine) {
    // A pod that waits for its volume holds a place, and costs no container.
    let waiting = json!({
        "volumes": [{"name": "v", "configMap": {"name": "absent"}}],
        "containers": [{"volumeMounts": [{"name": "v", "mountPath": "/v"}]}],
    });
    let cores =
        fs::read_to_string("/proc/cpuinfo").unwrap().lines().filter(|line| line.starts_with("processor")).count();
    for (flag, limit) in [("--max-pods=1", 1), ("--pods-per-core=1", cores)] {
        machine.step(flag);
        let kubelet = KubeletFixture::start(machine, &[flag]);
        for name in (0..limit).map(|index| format!("p{index}")) {
            kubelet.run(&name, waiting.clone());
            kubelet.wait_for_event(&name, "FailedMount");
        }
        kubelet.run("extra", json!({"containers": [{}]}));
        kubelet.expect(
            "extra",
            json!({"phase": "Failed", "reason": "OutOfpods", "message": format!("~capacity: {limit}")}),
        );
        kubelet.remove("extra");
        kubelet.remove("p0");
        kubelet.run("next", waiting.clone());
        kubelet.wait_for_event("next", "FailedMount");
        kubelet.remove("next");
    }
}

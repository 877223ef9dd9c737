//! Pods that the node refuses, and the flags that decide it. The kubelet's unit tests cover each reason.

use std::fs;
use std::net::TcpListener;

use mesolet_integration::{Machine, on_both_runtimes};
use serde_json::json;

use super::fixture::KubeletFixture;
use super::servers;

on_both_runtimes!(admission_follows_the_kubelets_flags);

const FROM_URL: &str = r#"
{apiVersion: v1, kind: Pod, metadata: {name: from-url}, spec: {hostIPC: true, containers: [{name: m, image: 'localhost:1/absent'}]}}
"#;

fn admission_follows_the_kubelets_flags(machine: &Machine) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("--manifest-url=http://{}/", listener.local_addr().unwrap());
    let _source = servers::manifests(listener, FROM_URL);
    let flags = ["--host-network-sources=", "--allowed-unsafe-sysctls=net.core.*"];
    let kubelet = KubeletFixture::start(machine, &[&flags[..], &[&url, "--oom-score-adj=250"]].concat());
    let sysctl = |name| json!({"sysctls": [{"name": name, "value": "777"}]});
    kubelet.run("network", json!({"hostNetwork": true, "containers": [{}]}));
    kubelet.run(
        "fine",
        json!({
            "hostIPC": true, "restartPolicy": "Never", "securityContext": sysctl("net.core.somaxconn"),
            "containers": [{"sh": "cat /proc/sys/net/core/somaxconn"}],
        }),
    );

    for (name, flag) in [("network", "--host-network-sources"), ("from-url", "--host-ipc-sources")] {
        machine.check(&format!("{flag} refuses a pod from another source"), || {
            kubelet.expect(name, json!({"phase": "Failed", "reason": "Forbidden", "message": format!("~{flag}")}));
            kubelet.wait_for_event(name, "Warning Forbidden: ");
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

//! Pods that the node rejects, and the settings and policy that decide it.

use mesolet_podsource::{Source, Update};

use super::harness::{ONE, TestNode, pod};

const PRIVILEGED: &str = "containers: [{name: main, image: 'i:1', securityContext: {privileged: true}}]";

async fn with_flags(flags: &[(&'static str, &'static str)]) -> TestNode {
    let mut node = TestNode::new();
    node.flags.extend(flags);
    node.start(Vec::new()).await;
    node
}

#[track_caller]
fn assert_rejected(node: &TestNode, name: &str, reason: &str, cause: &str) {
    let status = node.status(name);
    assert_eq!([&status["phase"], &status["reason"]], ["Failed", reason]);
    assert!(status["message"].as_str().unwrap().contains(cause), "{status}");
    node.assert_event(&format!("Warning {reason}: "));
}

#[tokio::test(start_paused = true)]
async fn a_rejected_pod_says_why_and_creates_nothing() {
    let large = "containers: [{name: main, image: 'i:1', resources: {requests: {cpu: '9999'}}}]";
    let with = |field: &str| format!("{field}, {ONE}");
    for (spec, reason, cause) in [
        (PRIVILEGED.to_owned(), "Forbidden", "--allow-privileged"),
        (with("hostNetwork: true"), "Forbidden", "--host-network-sources"),
        (with("hostPID: true"), "Forbidden", "--host-pid-sources"),
        (with("securityContext: {sysctls: [{name: kernel.msgmax, value: '7'}]}"), "SysctlForbidden", "kernel.msgmax"),
        (large.to_owned(), "OutOfcpu", "9999000"),
        (with("volumes: [{name: v, gcePersistentDisk: {pdName: disk}}]"), "UnsupportedField", "gcePersistentDisk"),
        (with("nodeSelector: {disk: ssd}"), "NodeAffinity", "node affinity/selector"),
    ] {
        let node = with_flags(&[("host-network-sources", ""), ("host-pid-sources", "http,etcd")]).await;
        node.apply(pod("p", &spec)).await;
        assert_rejected(&node, "p", reason, cause);
        node.assert_empty();
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_scheduled_source_skips_the_node_selector_and_may_use_host_namespaces() {
    let mut node = TestNode::new();
    node.policy.scheduled_source = Some(Source::Push);
    node.start(Vec::new()).await;
    node.send(Source::Url, Update::Upsert(pod("url", &format!("hostIPC: true, {ONE}")))).await;
    assert_rejected(&node, "url", "Forbidden", "--host-ipc-sources");
    node.send(Source::Push, Update::Upsert(pod("p", &format!("hostIPC: true, nodeSelector: {{a: b}}, {ONE}")))).await;
    assert_eq!(node.status("p")["phase"], "Running");
}

#[tokio::test(start_paused = true)]
async fn a_critical_pod_starts_once_its_victim_has_failed() {
    let node = with_flags(&[("max-pods", "1")]).await;
    node.apply(pod("victim", ONE)).await;
    node.apply(pod("critical", &format!("priorityClassName: system-node-critical, {ONE}"))).await;
    assert_rejected(&node, "victim", "Preempting", "in order to admit critical pod");
    assert_eq!(node.status("critical")["phase"], "Running");
}

#[tokio::test(start_paused = true)]
async fn a_pod_over_the_limit_is_rejected_and_a_removed_pod_frees_its_place() {
    // The node has two cores.
    for limit in [("max-pods", "2"), ("pods-per-core", "1")] {
        let node = with_flags(&[limit]).await;
        for name in ["a", "b", "extra"] {
            node.apply(pod(name, ONE)).await;
        }
        assert_rejected(&node, "extra", "OutOfpods", "capacity: 2");
        node.remove("a").await;
        node.apply(pod("next", ONE)).await;
        assert_eq!(node.status("next")["phase"], "Running");
    }
}

#[tokio::test(start_paused = true)]
async fn the_policy_decides_whether_new_settings_apply_to_an_adopted_pod() {
    for (readmit, running) in [(true, 0), (false, 1)] {
        let mut node = with_flags(&[("allow-privileged", "true")]).await;
        node.apply(pod("p", PRIVILEGED)).await;
        node.flags.pop();
        node.policy.readmit_adopted_pods = readmit;
        node.restart(vec![pod("p", PRIVILEGED)]).await;
        assert_eq!(node.running_containers().len(), running);
    }
}

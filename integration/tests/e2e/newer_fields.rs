//! The pod fields that Kubernetes 1.35 turns on, through an API server that has their feature gates.

use mesolet_integration::{Machine, Runtime};
use serde_json::json;

use crate::node::bound;

#[test]
#[ignore = "make test-long"]
fn a_node_carries_out_the_fields_of_later_releases() {
    let machine = Machine::start(Runtime::Cri);
    let gates = "--feature-gates=ContainerRestartRules=true,EnvFiles=true,HostnameOverride=true";
    let plane = machine.start_control_plane_with(&[gates]);

    machine.step("the kubelet takes new credentials from its kubeconfig");
    let kubeconfig = plane.kubeconfig_for("outsider", None);
    let kubelet = machine.start_kubelet_with(|command| _ = command.arg("--kubeconfig").arg(&kubeconfig));
    kubelet.process().wait_for_stderr(r#"User "outsider" cannot"#);
    std::fs::copy(plane.kubeconfig_for("system:node:node1", Some("system:nodes")), &kubeconfig).unwrap();
    plane.wait_for_condition("node/node1", "Ready");

    let (volumes, mounts) = (json!([{"name": "v", "emptyDir": {}}]), json!([{"name": "v", "mountPath": "/v"}]));
    machine.check("a rule restarts a container, and its own policy then ends an Always pod", || {
        let rules = json!([{"action": "Restart", "exitCodes": {"operator": "In", "values": [42]}}]);
        let main = json!({
            "sh": "[ -e /v/ran ] && exit 7; touch /v/ran; exit 42",
            "volumeMounts": mounts, "restartPolicy": "Never", "restartPolicyRules": rules,
        });
        plane.apply(bound("rules", json!({"restartPolicy": "Always", "volumes": volumes, "containers": [main]})));
        let status = &plane.wait_for_field("pod/rules", "/status/phase", "Failed")["status"]["containerStatuses"][0];
        assert_eq!((&status["restartCount"], &status["state"]["terminated"]["exitCode"]), (&json!(1), &json!(7)));
    });
    machine.check("a container's own policy restarts it in a Never pod", || {
        let main = json!({"sh": "[ -e /v/ran ] || { touch /v/ran; exit 1; }", "volumeMounts": mounts, "restartPolicy": "OnFailure"});
        plane.apply(bound("own", json!({"restartPolicy": "Never", "volumes": volumes, "containers": [main]})));
        let pod = plane.wait_for_field("pod/own", "/status/phase", "Succeeded");
        assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 1);
    });
    machine.check("the host name is overridden, and a variable comes from a file", || {
        let from_file = |name, optional| {
            let selector = json!({"volumeName": "v", "path": "env", "key": name, "optional": optional});
            json!({"name": name, "valueFrom": {"fileKeyRef": selector}})
        };
        let init = json!({"name": "init", "sh": "echo \"A='a b'\" >/v/env", "volumeMounts": mounts});
        let script = "printf %s \"$A ${B-unset} $(hostname) $(grep -c db.test /etc/hosts)\" >/dev/termination-log";
        let main = json!({"sh": script, "env": [from_file("A", false), from_file("B", true)]});
        let mut spec =
            json!({"restartPolicy": "Never", "volumes": volumes, "initContainers": [init], "containers": [main]});
        (spec["hostnameOverride"], spec["hostname"], spec["subdomain"]) = (json!("db.test"), json!("h"), json!("s"));
        plane.apply(bound("names", spec));
        plane.wait_for_field(
            "pod/names",
            "/status/containerStatuses/0/state/terminated/message",
            "a b unset db.test 1",
        );
    });
}

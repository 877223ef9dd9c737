//! `mesolet kubelet --kubeconfig`: a node with no Mesos, on a real API server, under the Node authorizer.

use mesolet_integration::{ControlPlane, Kubelet, Machine, NODE_IP, Runtime, pod, wait_for};
use serde_json::{Value, json};

pub(crate) fn join<'m>(machine: &'m Machine, plane: &ControlPlane<'_>, flags: &[&str]) -> Kubelet<'m> {
    let kubeconfig = plane.kubeconfig_for("system:node:node1", Some("system:nodes"));
    machine.start_kubelet_with(|command| _ = command.arg("--kubeconfig").arg(kubeconfig).args(flags))
}

pub(crate) fn bound(name: &str, mut spec: Value) -> Value {
    (spec["nodeName"], spec["automountServiceAccountToken"]) = (json!("node1"), json!(false));
    pod(name, spec)
}

#[test]
fn a_standalone_kubelet_works_as_a_kubernetes_node() {
    let machine = Machine::start(Runtime::Cri);
    let plane = machine.start_control_plane();
    let kubelet = join(&machine, &plane, &["--max-pods=17"]);

    let node = plane.wait_for_condition("node/node1", "Ready");
    machine.check("the Node has its address and its capacity", || {
        assert_eq!(node["status"]["addresses"][0], json!({"type": "InternalIP", "address": NODE_IP}));
        assert_eq!(node["status"]["allocatable"]["pods"], "17");
    });
    machine.check("the Node owns its Lease", || {
        plane.wait_for_field(
            "-n kube-node-lease lease/node1",
            "/metadata/ownerReferences/0/uid",
            node["metadata"]["uid"].clone(),
        );
    });
    machine.check("the kubelet's start is an event", || {
        wait_for("the starting event", || plane.list("events").iter().any(|event| event["reason"] == "Starting"));
    });

    machine.check("the Node's labels and extended resources decide admission", || {
        plane.kubectl(&[
            "patch",
            "node/node1",
            "--subresource=status",
            r#"--patch={"status":{"capacity":{"a.io/b":1}}}"#,
        ]);
        plane.wait_for_field("node/node1", "/status/allocatable/a.io~1b", "1");
        for (name, spec, reason) in [
            ("greedy", json!({"containers": [{"resources": {"limits": {"a.io/b": 2}}}]}), "OutOfa.io/b"),
            ("selective", json!({"nodeSelector": {"disk": "ssd"}, "containers": [{}]}), "NodeAffinity"),
        ] {
            plane.apply(bound(name, spec));
            plane.wait_for_field(&format!("pod/{name}"), "/status/reason", reason);
            plane.kubectl(&["delete", "pod", name]);
        }
    });
    machine.check("claims reach their volumes", || claims_reach_their_volumes(&machine, &plane));

    machine.step("a pod with a probe starts");
    let probe = json!({"exec": {"command": ["true"]}, "periodSeconds": 1, "timeoutSeconds": 60});
    let main = json!({"resources": {"requests": {"cpu": "10m"}}, "readinessProbe": probe});
    plane.apply(bound("web", json!({"containers": [main]})));
    plane.wait_for_condition("pod/web", "Ready");
    machine.check("a resize beyond the node is reported as infeasible", || a_resize_is_infeasible(&plane));
    machine.step("the status catches up after an outage of the API server");
    status_catches_up_after_an_outage(&machine, &plane);
    machine.step("a restart of the kubelet changes no pod");
    let kubelet = a_restart_changes_no_pod(&machine, &plane, kubelet);
    machine.step("mirror pods follow static ones");
    mirror_pods_follow_static_ones(&machine, &plane, kubelet);
    machine.check("a kubelet with no permissions logs the refusal", || {
        let kubeconfig = plane.kubeconfig_for("outsider", None);
        let kubelet = machine.start_kubelet_with(|command| _ = command.arg("--kubeconfig").arg(kubeconfig));
        kubelet.process().wait_for_stderr(r#"User "outsider" cannot list resource "pods""#);
    });
}

fn claims_reach_their_volumes(machine: &Machine, plane: &ControlPlane<'_>) {
    let file = machine.write("local/file", "kept");
    let sources = [
        ("local", json!({"local": {"path": file.parent()}})),
        ("host", json!({"hostPath": {"path": machine.dir().join("made"), "type": "DirectoryOrCreate"}})),
    ];
    for (name, mut volume) in sources {
        let wanted = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}, "volumeName": name});
        plane.apply(
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": wanted}),
        );
        // What the controller manager would do.
        let claim = plane.get(&format!("pvc/{name}"));
        volume["claimRef"] = json!({"namespace": "default", "name": name, "uid": claim["metadata"]["uid"]});
        (volume["accessModes"], volume["capacity"]) = (json!(["ReadWriteOnce"]), json!({"storage": "1Mi"}));
        let anywhere = json!({"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]});
        volume["nodeAffinity"] = json!({"required": {"nodeSelectorTerms": [anywhere]}});
        plane
            .apply(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": volume}));
        plane.kubectl(&["patch", "pvc", name, "--subresource=status", r#"--patch={"status":{"phase":"Bound"}}"#]);
    }
    let script =
        "{ cat /local/file; stat -c ' %g' /local/file /host; touch /host/f 2>&1; } >/dev/termination-log; true";
    plane.apply(bound("claims", json!({
        "restartPolicy": "Never",
        "securityContext": {"fsGroup": 1234},
        "volumes": [
            {"name": "local", "persistentVolumeClaim": {"claimName": "local"}},
            {"name": "host", "persistentVolumeClaim": {"claimName": "host", "readOnly": true}},
        ],
        "containers": [{"sh": script, "volumeMounts": [{"name": "local", "mountPath": "/local"}, {"name": "host", "mountPath": "/host"}]}],
    })));
    let ended = plane.wait_for_field("pod/claims", "/status/phase", "Succeeded");
    let message = &ended["status"]["containerStatuses"][0]["state"]["terminated"]["message"];
    assert_eq!(message, "kept 1234\n 0\ntouch: /host/f: Read-only file system\n");
    plane.kubectl(&["delete", "pod", "claims"]);
    assert!(file.exists());
}

fn a_resize_is_infeasible(plane: &ControlPlane<'_>) {
    let resize = |cpu| {
        let patch = json!({"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": cpu}}}]}});
        plane.kubectl(&["patch", "pod", "web", "--subresource=resize", &format!("--patch={patch}")]);
    };
    resize("9000");
    let refused = plane.wait_for_condition("pod/web", "PodResizePending");
    assert_eq!(refused["status"]["containerStatuses"][0]["resources"]["requests"]["cpu"], "10m");
    assert!(refused["status"].to_string().contains("Infeasible"));
    resize("10m");
    wait_for("the condition to go", || !plane.get("pod/web")["status"].to_string().contains("PodResizePending"));
}

fn status_catches_up_after_an_outage(machine: &Machine, plane: &ControlPlane<'_>) {
    let first = machine.wait_for_container("web", "main");
    plane.kill_api_server();
    machine.kill(&first);
    wait_for("a new container", || machine.wait_for_container("web", "main").id != first.id);
    plane.start_api_server();
    plane.wait_for_field("pod/web", "/status/containerStatuses/0/restartCount", 1);
}

fn a_restart_changes_no_pod<'m>(machine: &'m Machine, plane: &ControlPlane<'_>, kubelet: Kubelet<'m>) -> Kubelet<'m> {
    plane.apply(bound("late", json!({"activeDeadlineSeconds": 1, "containers": [{}]})));
    let before =
        [plane.wait_for_field("pod/late", "/status/phase", "Failed"), plane.wait_for_condition("pod/web", "Ready")];
    drop(kubelet);
    let kubelet = join(machine, plane, &[]);
    // By the time that a new pod runs, the old ones have been adopted.
    plane.apply(bound("next", json!({"containers": [{}]})));
    plane.wait_for_condition("pod/next", "Ready");
    assert_eq!(
        ["pod/late", "pod/web"].map(|pod| plane.get(pod)["status"].take()),
        before.map(|mut pod| pod["status"].take())
    );
    plane.kubectl(&["delete", "pods", "--all"]);
    wait_for("no container to be left", || machine.containers().is_empty());
    kubelet
}

fn mirror_pods_follow_static_ones(machine: &Machine, plane: &ControlPlane<'_>, kubelet: Kubelet<'_>) {
    for name in ["kept", "dropped", "orphan"] {
        kubelet.add(name, json!({"containers": [{}]}));
    }
    let first = plane.wait_for_condition("pod/kept-node1", "Ready");
    plane.kubectl(&["delete", "pod", "kept-node1", "--wait=false"]);
    wait_for("a new mirror", || {
        let uid = plane.get("pod/kept-node1")["metadata"]["uid"].take();
        !uid.is_null() && uid != first["metadata"]["uid"]
    });
    let second = plane.wait_for_condition("pod/kept-node1", "Ready");
    assert_eq!(second["status"]["containerStatuses"], first["status"]["containerStatuses"]);

    plane.wait_for_condition("pod/dropped-node1", "Ready");
    kubelet.remove("dropped");
    plane.wait_until_gone("pod/dropped-node1");

    plane.wait_for_condition("pod/orphan-node1", "Ready");
    drop(kubelet);
    std::fs::remove_file(machine.dir().join("static-pods/orphan.yaml")).unwrap();
    let kubelet = join(machine, plane, &[]);
    plane.wait_until_gone("pod/orphan-node1");
    assert_eq!(plane.get("pod/kept-node1")["metadata"]["uid"], second["metadata"]["uid"]);
    drop(kubelet);
}

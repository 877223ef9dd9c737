//! Pods that lose their sandbox or their kubelet.

use std::fs;
use std::net::TcpListener;

use mesolet_integration::{Machine, on_both_runtimes, wait_for};
use serde_json::json;

use super::fixture::{KubeletFixture, wait_script};
use super::servers;

on_both_runtimes!(a_dead_sandbox_is_replaced_and_the_init_containers_run_again, a_restarted_kubelet_adopts_its_pods,);

fn a_dead_sandbox_is_replaced_and_the_init_containers_run_again(machine: &Machine) {
    let kubelet = KubeletFixture::start(machine, &[]);
    let kept = json!([{"name": "v", "mountPath": "/v"}]);
    kubelet.run(
        "rebuilt",
        json!({
            "volumes": [{"name": "v", "emptyDir": {"medium": "Memory"}}],
            "initContainers": [{"name": "init", "sh": "echo init >>/v/order", "volumeMounts": kept}],
            "containers": [{"sh": "echo main >>/v/order; cp /v/order /t; exec sleep 3600", "volumeMounts": kept}],
        }),
    );
    kubelet.wait_for_file("rebuilt", "order", "init main");
    kubelet.expect("rebuilt", json!({"phase": "Running"}));
    machine.kill(kubelet.containers("rebuilt").iter().find(|it| it.sandbox).unwrap());

    kubelet.wait_for_file("rebuilt", "order", "init main init main");
    let replaced = json!({"name": "main", "restartCount": 1, "ready": true, "lastState": {"terminated": {}}});
    let status = kubelet
        .expect("rebuilt", json!({"containerStatuses": [replaced], "initContainerStatuses": [{"restartCount": 1}]}));
    kubelet.wait_for_event("rebuilt", "Normal SandboxChanged: ");
    assert_eq!(kubelet.exec("rebuilt", "main", "hostname -i"), status["podIP"]);
    wait_for("the dead sandbox to be removed", || {
        kubelet.containers("rebuilt").iter().filter(|it| it.sandbox).count() == 1
    });
}

fn a_restarted_kubelet_adopts_its_pods(machine: &Machine) {
    let kubelet = KubeletFixture::start(machine, &[]);
    kubelet.run(
        "steady",
        json!({
            "volumes": [{"name": "v", "emptyDir": {"medium": "Memory"}}],
            "initContainers": [{"name": "init", "sh": "echo init >>/t/order"}],
            "containers": [{
                "sh": "[ -e /v/ran ] && exec sleep 3600; touch /v/ran; exit 5",
                "volumeMounts": [{"name": "v", "mountPath": "/v", "subPath": "part"}],
                "readinessProbe": {"exec": {"command": ["true"]}, "periodSeconds": 1, "timeoutSeconds": 60},
            }],
        }),
    );
    kubelet.run(
        "unseen",
        json!({"restartPolicy": "Never", "containers": [{"sh": format!("{}; echo last words", wait_script("go"))}]}),
    );
    kubelet.run("dropped", json!({"containers": [{}]}));
    let steady = kubelet.expect("steady", json!({"containerStatuses": [{"restartCount": 1, "ready": true}]}));
    for pod in ["unseen", "dropped"] {
        kubelet.expect(pod, json!({"phase": "Running"}));
    }
    let (dropped, dropped_dir) =
        (kubelet.containers("dropped"), format!("/var/lib/kubelet/pods/{}", kubelet.uid("dropped")));
    let unseen = kubelet.folder("unseen");
    kubelet.crash();

    fs::write(unseen.join("go"), "").unwrap();
    fs::remove_file(machine.dir().join("static-pods/dropped.yaml")).unwrap();
    let unanswered = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", unanswered.local_addr().unwrap());
    let kubelet = KubeletFixture::start(machine, &["--manifest-url", &url, "--http-check-frequency", "1s"]);

    machine.check("a running pod keeps its status and its volumes", || {
        let same = ["startTime", "podIP", "containerStatuses", "initContainerStatuses"];
        kubelet.expect("steady", same.into_iter().map(|field| (field, steady[field].clone())).collect());
        assert_eq!(kubelet.exec("steady", "main", "ls /v; cat /t/order"), "ran\ninit");
        assert_eq!(kubelet.count_events("steady", "Started"), 0);
    });
    machine.check("an exit while the kubelet was down is reported", || {
        assert_eq!(kubelet.output("unseen", "main"), "last words");
        kubelet.expect("unseen", json!({"phase": "Succeeded"}));
    });
    machine.check("a pod with no manifest is removed only once every source has answered", || {
        assert_eq!(kubelet.containers("dropped"), dropped);
        let _source = servers::manifests(unanswered, r#"{"apiVersion": "v1", "kind": "List", "items": []}"#);
        wait_for("the dropped pod's files to go", || !fs::exists(&dropped_dir).unwrap());
        assert_eq!(kubelet.containers("dropped"), []);
    });
}

//! Pods that change, lose their sandbox, or lose their kubelet.

use std::fs;
use std::net::TcpListener;

use mesolet_integration::{IMAGE, Machine, Runtime, on_both_runtimes, wait_for};
use serde_json::json;

use super::fixture::{KubeletFixture, wait_script};
use super::servers;

on_both_runtimes!(a_new_image_or_a_dead_sandbox_restarts_only_what_it_must, a_restarted_kubelet_adopts_its_pods,);

fn a_new_image_or_a_dead_sandbox_restarts_only_what_it_must(machine: &Machine) {
    const OTHER: &str = "localhost/busybox:other";
    match machine.runtime() {
        Runtime::Docker => machine.output(machine.command("docker").args(["tag", IMAGE, OTHER])).success(),
        Runtime::Cri => machine.output(machine.ctr(&["images", "tag", IMAGE, OTHER])).success(),
    };
    let kubelet = KubeletFixture::start(machine, &[]);
    let edited = |image| json!({"restartPolicy": "Never", "containers": [{"image": image}, {"name": "beside"}]});
    kubelet.run("edited", edited(IMAGE));
    let kept = json!([{"name": "v", "mountPath": "/v"}]);
    kubelet.run(
        "rebuilt",
        json!({
            "volumes": [{"name": "v", "emptyDir": {"medium": "Memory"}}],
            "initContainers": [{"name": "init", "sh": "echo init >>/v/order", "volumeMounts": kept}],
            "containers": [{"sh": "echo main >>/v/order; cp /v/order /t; exec sleep 3600", "volumeMounts": kept}],
        }),
    );
    kubelet.run("once", json!({"restartPolicy": "Never", "containers": [{}]}));

    let before = kubelet.expect("edited", json!({"phase": "Running"}));
    kubelet.run("edited", edited(OTHER));
    kubelet.wait_for_file("rebuilt", "order", "init main");
    for pod in ["rebuilt", "once"] {
        kubelet.expect(pod, json!({"phase": "Running"}));
        machine.kill(kubelet.containers(pod).iter().find(|it| it.sandbox).unwrap());
    }

    let replaced = json!({"name": "main", "restartCount": 1, "ready": true, "lastState": {"terminated": {}}});
    machine.check("a new image restarts only its container", || {
        kubelet.expect(
            "edited",
            json!({"podIP": before["podIP"], "containerStatuses": [before["containerStatuses"][0], replaced]}),
        );
        kubelet.wait_for_event("edited", "Normal Killing: Container main definition changed, will be restarted");
        kubelet.wait_for_event("edited", OTHER);
    });

    machine.check("a dead sandbox is replaced, and the init containers run again", || {
        kubelet.wait_for_file("rebuilt", "order", "init main init main");
        let status = kubelet.expect(
            "rebuilt",
            json!({"containerStatuses": [replaced], "initContainerStatuses": [{"restartCount": 1}]}),
        );
        kubelet.wait_for_event("rebuilt", "Normal SandboxChanged: ");
        assert_eq!(kubelet.exec("rebuilt", "main", "hostname -i"), status["podIP"]);
        wait_for("the dead sandbox to be removed", || {
            kubelet.containers("rebuilt").iter().filter(|it| it.sandbox).count() == 1
        });
    });
    machine.check("a dead sandbox fails a pod that never restarts", || {
        kubelet.expect("once", json!({"phase": "Failed", "containerStatuses": [{"restartCount": 0}]}));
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
        "crashing",
        json!({"containers": [{"sh": format!("[ -e /t/ran ] && {}; touch /t/ran; exit 7", wait_script("go"))}]}),
    );
    kubelet.run(
        "unseen",
        json!({"restartPolicy": "Never", "containers": [{"sh": format!("{}; echo last words", wait_script("go"))}]}),
    );
    kubelet.run("dropped", json!({"containers": [{}]}));
    let steady = kubelet.expect("steady", json!({"containerStatuses": [{"restartCount": 1, "ready": true}]}));
    kubelet.expect("crashing", json!({"containerStatuses": [{"restartCount": 1, "ready": true}]}));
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
    machine.check("the crash back-off is remembered", || {
        // A container with no record of crashes would be restarted at once.
        kubelet.expect_container("crashing", "main", json!({"restartCount": 1, "ready": true}));
        kubelet.touch("crashing", "go");
        kubelet.expect_container(
            "crashing",
            "main",
            json!({"restartCount": 1, "state": {"waiting": {"message": "~back-off 10s"}}}),
        );
    });

    machine.check("a pod with no manifest is removed only once every source has answered", || {
        assert_eq!(kubelet.containers("dropped"), dropped);
        let _source = servers::manifests(unanswered, r#"{"apiVersion": "v1", "kind": "List", "items": []}"#);
        wait_for("the dropped pod's files to go", || !fs::exists(&dropped_dir).unwrap());
        assert_eq!(kubelet.containers("dropped"), []);
    });
}

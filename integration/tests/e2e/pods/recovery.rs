//! Pods that change, lose their sandbox, or lose their kubelet.

use std::fs;
use std::net::TcpListener;

use mesolet_integration::{IMAGE, Machine, Runtime, on_both_runtimes, wait_for};
use serde_json::json;

use super::servers;
use super::site::{Site, until};

on_both_runtimes!(
    a_new_image_or_a_dead_sandbox_restarts_only_what_it_must,
    a_restarted_kubelet_adopts_its_pods_and_clears_the_rest_once_every_source_has_spoken,
);

fn a_new_image_or_a_dead_sandbox_restarts_only_what_it_must(machine: &Machine) {
    const OTHER: &str = "localhost/busybox:other";
    match machine.runtime() {
        Runtime::Docker => machine.output(machine.command("docker").args(["tag", IMAGE, OTHER])).success(),
        Runtime::Cri => machine.output(machine.ctr(&["images", "tag", IMAGE, OTHER])).success(),
    };
    let site = Site::start(machine, &[]);
    let edited = |image| json!({"restartPolicy": "Never", "containers": [{"image": image}, {"name": "beside"}]});
    site.run("edited", edited(IMAGE));
    let kept = json!([{"name": "v", "mountPath": "/v"}]);
    site.run(
        "rebuilt",
        json!({
            "volumes": [{"name": "v", "emptyDir": {"medium": "Memory"}}],
            "initContainers": [{"name": "init", "sh": "echo init >>/v/order", "volumeMounts": kept}],
            "containers": [{"sh": "echo main >>/v/order; cp /v/order /t; exec sleep 3600", "volumeMounts": kept}],
        }),
    );
    site.run("once", json!({"restartPolicy": "Never", "containers": [{}]}));

    let before = site.expect("edited", json!({"phase": "Running"}));
    site.run("edited", edited(OTHER));
    site.wait_for_file("rebuilt", "order", "init main");
    for pod in ["rebuilt", "once"] {
        site.expect(pod, json!({"phase": "Running"}));
        machine.kill(site.containers(pod).iter().find(|it| it.sandbox).unwrap());
    }

    let replaced = json!({"name": "main", "restartCount": 1, "ready": true, "lastState": {"terminated": {}}});
    site.expect(
        "edited",
        json!({"podIP": before["podIP"], "containerStatuses": [before["containerStatuses"][0], replaced]}),
    );
    site.wait_for_event("edited", "Normal Killing: Container main definition changed, will be restarted");
    site.wait_for_event("edited", OTHER);

    site.wait_for_file("rebuilt", "order", "init main init main");
    let status = site
        .expect("rebuilt", json!({"containerStatuses": [replaced], "initContainerStatuses": [{"restartCount": 1}]}));
    site.wait_for_event("rebuilt", "Normal SandboxChanged: ");
    assert_eq!(site.exec("rebuilt", "main", "hostname -i"), status["podIP"]);
    wait_for("the dead sandbox to be removed", || {
        site.containers("rebuilt").iter().filter(|it| it.sandbox).count() == 1
    });
    site.expect("once", json!({"phase": "Failed", "containerStatuses": [{"restartCount": 0}]}));
}

fn a_restarted_kubelet_adopts_its_pods_and_clears_the_rest_once_every_source_has_spoken(machine: &Machine) {
    let site = Site::start(machine, &[]);
    site.run(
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
    site.run(
        "crashing",
        json!({"containers": [{"sh": format!("[ -e /t/ran ] && {}; touch /t/ran; exit 7", until("go"))}]}),
    );
    site.run(
        "unseen",
        json!({"restartPolicy": "Never", "containers": [{"sh": format!("{}; echo last words", until("go"))}]}),
    );
    site.run("dropped", json!({"containers": [{}]}));
    let steady = site.expect("steady", json!({"containerStatuses": [{"restartCount": 1, "ready": true}]}));
    site.expect("crashing", json!({"containerStatuses": [{"restartCount": 1, "ready": true}]}));
    for pod in ["unseen", "dropped"] {
        site.expect(pod, json!({"phase": "Running"}));
    }
    let (dropped, dropped_dir) = (site.containers("dropped"), format!("/var/lib/kubelet/pods/{}", site.uid("dropped")));
    let unseen = site.folder("unseen");
    site.crash();

    fs::write(unseen.join("go"), "").unwrap();
    fs::remove_file(machine.dir().join("static-pods/dropped.yaml")).unwrap();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", silent.local_addr().unwrap());
    let site = Site::start(machine, &["--manifest-url", &url, "--http-check-frequency", "1s"]);

    let same = ["startTime", "podIP", "containerStatuses", "initContainerStatuses"];
    site.expect("steady", same.into_iter().map(|field| (field, steady[field].clone())).collect());
    assert_eq!(site.exec("steady", "main", "ls /v; cat /t/order"), "ran\ninit");
    assert_eq!(site.count_events("steady", "Started"), 0);
    assert_eq!(site.output("unseen", "main"), "last words");
    site.expect("unseen", json!({"phase": "Succeeded"}));
    // A container with no record of crashes would be restarted at once.
    site.expect_of("crashing", "main", json!({"restartCount": 1, "ready": true}));
    site.touch("crashing", "go");
    site.expect_of("crashing", "main", json!({"restartCount": 1, "state": {"waiting": {"message": "~back-off 10s"}}}));

    assert_eq!(site.containers("dropped"), dropped);
    let _source = servers::manifests(silent, r#"{"apiVersion": "v1", "kind": "List", "items": []}"#);
    wait_for("the dropped pod's files to go", || !fs::exists(&dropped_dir).unwrap());
    assert_eq!(site.containers("dropped"), []);
}

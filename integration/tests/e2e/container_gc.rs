//! Garbage collection of dead containers.

use std::fs;

use mesolet_integration::{IMAGE, Machine, Runtime, on_both_runtimes, wait_for};
use serde_json::json;

on_both_runtimes!(only_the_kubelets_own_dead_containers_are_removed_with_their_files);

fn only_the_kubelets_own_dead_containers_are_removed_with_their_files(machine: &Machine) {
    let foreign = match machine.runtime() {
        Runtime::Docker => machine.output(machine.command("docker").args(["create", IMAGE, "true"])),
        Runtime::Cri => machine.output(machine.ctr(&["containers", "create", IMAGE, "foreign"])),
    };
    foreign.success();
    let kubelet = machine.start_kubelet(&[
        "--sync-frequency=200ms",
        "--max-container-restart-period=1s",
        "--maximum-dead-containers-per-container=2",
    ]);
    let script = "echo run >>/v/runs; [ $(wc -l </v/runs) = 5 ] || exit 1; exec sleep 3600";
    let main = json!({"sh": script, "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    kubelet.add("flaky", json!({"containers": [main], "volumes": [{"name": "v", "emptyDir": {}}]}));
    let pod = kubelet.wait_for_status("flaky", "/containerStatuses/0/restartCount", 4);
    let uid = pod["metadata"]["uid"].as_str().unwrap();

    let names = |dir: String| {
        let mut names: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        names.join(" ".as_ref()).into_string().unwrap()
    };
    wait_for("the two oldest runs to go", || {
        let found = (
            machine.containers().iter().filter(|container| container.name == "main").count(),
            names(format!("/var/log/pods/default_flaky-node1_{uid}/main")),
            names(format!("/var/lib/kubelet/pods/{uid}/containers/main")),
            fs::read_dir("/var/log/containers").unwrap().count(),
        );
        if found == (3, "2.log 3.log 4.log".to_owned(), "2 3 4".to_owned(), 3) { Ok(()) } else { Err(found) }
    });
    assert_eq!(machine.containers().iter().filter(|container| container.pod.is_empty()).count(), 1);
    kubelet.wait_for_status("flaky", "/containerStatuses/0/restartCount", 4);
}

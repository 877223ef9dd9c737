//! A standalone kubelet is stopped, and the new one takes its directory and containers.

use std::path::Path;

use mesolet_integration::{Machine, on_both_runtimes};
use serde_json::json;

use super::{Fixtures, assert_each_ran_once, half_finished, install_new, released};

on_both_runtimes!(
    #[ignore = "make test-upgrade"]
    a_new_kubelet_adopts_and_removes_the_released_ones_pods
);

fn a_new_kubelet_adopts_and_removes_the_released_ones_pods(machine: &Machine) {
    machine.install(&released());
    let kubelet = machine.start_kubelet(&[]);
    kubelet.add("half", half_finished());
    kubelet.add("removed", json!({"containers": [{}]}));
    kubelet.wait_for_status("half", "/containerStatuses/0/state/terminated/exitCode", 3);
    let before = kubelet.wait_for_status("half", "/containerStatuses/1/ready", true);
    let main = machine.wait_for_container("half-node1", "main");
    machine.wait_for_container("removed-node1", "main");
    let entries = ["last-runtime.json", "sources"];
    Fixtures::new(machine.runtime()).copy("kubelet", Path::new("/var/lib/kubelet"), &entries);

    machine.step("the new kubelet adopts the pods");
    drop(kubelet);
    std::fs::remove_file(machine.dir().join("static-pods/removed.yaml")).unwrap();
    install_new(machine);
    let kubelet = machine.start_kubelet(&[]);
    for list in ["containerStatuses", "initContainerStatuses"] {
        kubelet.wait_for_status("half", &format!("/{list}"), before["status"][list].clone());
    }
    assert_eq!(machine.wait_for_container("half-node1", "main"), main);
    assert_each_ran_once(&machine.exec(&main, "cat /scratch/runs").success().stdout);

    machine.step("the new kubelet removes all that the released one made");
    kubelet.remove("half");
    mesolet_integration::wait_for("all that the released kubelet made for pods to go", || {
        let folders = ["/var/lib/kubelet/pods", "/var/log/pods", "/var/log/containers"];
        let left = Vec::from_iter(folders.iter().flat_map(|it| std::fs::read_dir(it).unwrap()).flatten());
        if left.is_empty() && machine.containers().is_empty() { Ok(()) } else { Err(left) }
    });
}

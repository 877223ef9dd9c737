//! Which orphaned pod directories the kubelet removes, where another kubelet has used the same paths.

use std::fs;
use std::path::{Path, PathBuf};

use mesolet_integration::{Machine, Runtime, wait_for};
use serde_json::json;

use super::fixture::KubeletFixture;

const PODS: &str = "/var/lib/kubelet/pods";

/// Writes a pod's volume, its log and the link to that, as any kubelet does, and returns the three.
fn write_pod_files(uid: &str, volume: &str) -> [PathBuf; 3] {
    let data = Path::new(PODS).join(uid).join("volumes/kubernetes.io~empty-dir").join(volume);
    let log = PathBuf::from(format!("/var/log/pods/shop_db_{uid}/main/0.log"));
    let link = PathBuf::from(format!("/var/log/containers/db_shop_main-{uid}.log"));
    [&data, &log, &link].into_iter().for_each(|file| fs::create_dir_all(file.parent().unwrap()).unwrap());
    [&data, &log].into_iter().for_each(|file| fs::write(file, "kept").unwrap());
    std::os::unix::fs::symlink(&log, &link).unwrap();
    [data, log, link]
}

#[test]
fn another_kubelets_root_directory_is_refused_and_left_as_it_is() {
    let machine = Machine::start(Runtime::Cri);
    let theirs = write_pod_files("theirs", "v/data");
    fs::create_dir(machine.dir().join("none")).unwrap();
    let refusal = machine.output(machine.mesolet(&["kubelet", "--runonce", "--config=none"]));
    assert!(theirs.iter().all(|file| file.exists()));
    assert!(refusal.code != 0 && refusal.stderr.contains("another kubelet uses /var/lib/kubelet"));
    assert_eq!(fs::read_dir("/var/lib/kubelet").unwrap().count(), 1);
}

#[test]
fn only_orphans_that_this_or_the_first_release_made_are_removed() {
    let machine = Machine::start(Runtime::Cri);
    let kubelet = KubeletFixture::start(&machine, &[]);
    kubelet.run("unmarked", json!({"containers": [{}]}));
    kubelet.expect("unmarked", json!({"phase": "Running"}));
    let unmarked = Path::new(PODS).join(kubelet.uid("unmarked"));
    kubelet.process().signal(mesolet_integration::Signal::SIGSTOP);
    kubelet.delete("unmarked");
    kubelet.crash();

    // With its markers gone, only its containers show that mesolet made `unmarked`. Only the file `v.ready` shows that
    // mesolet 0.1.0 made `released`.
    [".mesolet", "containers"].iter().for_each(|name| mesolet_daemon::tree::remove(&unmarked.join(name)).unwrap());
    let (released, theirs) = (write_pod_files("released", "v.ready"), write_pod_files("theirs", "v/data"));
    let kubelet = KubeletFixture::start(&machine, &[]);
    wait_for("the orphans to go", || !unmarked.exists() && released.iter().all(|file| !file.exists()));
    assert!(theirs.iter().all(|file| file.exists()));
    kubelet.process().wait_for_stderr("pods/theirs will not be removed");
}

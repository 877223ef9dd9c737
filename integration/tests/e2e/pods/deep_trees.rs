//! Directory trees that a pod makes hard to measure or remove.

use std::fs;
use std::path::{Path, PathBuf};

use mesolet_integration::{Machine, Runtime, wait_for};
use nix::fcntl::{OFlag, open, openat};
use nix::sys::stat::{Mode, mkdirat};
use serde_json::{Value, json};

use super::fixture::KubeletFixture;

const PODS: &str = "/var/lib/kubelet/pods";

fn with_volume(empty_dir: Value, script: &str) -> Value {
    let mounts = json!([{"name": "v", "mountPath": "/v"}]);
    json!({"volumes": [{"name": "v", "emptyDir": empty_dir}], "containers": [{"sh": script, "volumeMounts": mounts}]})
}

/// Waits until the pod runs.
fn volume_of(kubelet: &KubeletFixture<'_>, pod: &str) -> PathBuf {
    kubelet.expect(pod, json!({"phase": "Running"}));
    Path::new(PODS).join(kubelet.uid(pod)).join("volumes/kubernetes.io~empty-dir/v")
}

/// Returns the deepest directory. A shell in the pod would take minutes to do the same.
pub(crate) fn nest(root: &Path, depth: usize) -> fs::File {
    let mut at = open(root, OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty()).unwrap();
    for _ in 0..depth {
        mkdirat(&at, "d", Mode::S_IRWXU).unwrap();
        at = openat(&at, "d", OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty()).unwrap();
    }
    at.into()
}

#[test]
fn a_tree_100_000_deep_is_removed_with_its_pod() {
    let machine = Machine::start(Runtime::Cri);
    let kubelet = KubeletFixture::start(&machine, &[]);
    kubelet.run("deep", with_volume(json!({}), "exec sleep 3600"));
    nest(&volume_of(&kubelet, "deep"), 100_000);
    kubelet.delete("deep");
    kubelet.process().wait_until("the pod's files to go", || fs::read_dir(PODS).unwrap().next().is_none());
    kubelet.wait_until_gone("deep");
}

#[test]
fn unusual_files_count_towards_disk_limits() {
    let machine = Machine::start(Runtime::Cri);
    let kubelet = KubeletFixture::start(&machine, &["--volume-stats-agg-period=200ms"]);
    kubelet.run("hidden", with_volume(json!({"sizeLimit": "1Mi"}), "exec sleep 3600"));
    for (name, file) in [("hosts", "/etc/hosts"), ("message", "/dev/termination-log")] {
        let script = format!("head -c 2000000 /dev/zero >{file}; exec sleep 3600");
        kubelet
            .run(name, json!({"containers": [{"sh": script, "resources": {"limits": {"ephemeral-storage": "1Mi"}}}]}));
    }
    machine.check("a file beyond PATH_MAX counts", || {
        let bottom = nest(&volume_of(&kubelet, "hidden"), 3000);
        let file = openat(&bottom, "f", OFlag::O_CREAT | OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::S_IRWXU).unwrap();
        std::io::Write::write_all(&mut fs::File::from(file), &vec![1; 2 << 20]).unwrap();
        kubelet.expect("hidden", json!({"reason": "Evicted", "message": "~Usage of EmptyDir volume \"v\" exceeds"}));
    });
    machine.check("/etc/hosts and the termination message count", || {
        for name in ["hosts", "message"] {
            kubelet.expect(name, json!({"reason": "Evicted", "message": "~Pod ephemeral local storage usage exceeds"}));
        }
    });
}

#[test]
fn a_removal_that_a_crash_interrupted_is_finished_by_the_next_kubelet() {
    let machine = Machine::start(Runtime::Cri);
    KubeletFixture::start(&machine, &[]).crash();
    let trash = Path::new(PODS).join(".mesolet-trash-0123456789abcdef");
    fs::create_dir(&trash).unwrap();
    nest(&trash, 3000);
    let _site = KubeletFixture::start(&machine, &[]);
    wait_for("the trash to go", || !trash.exists());
}

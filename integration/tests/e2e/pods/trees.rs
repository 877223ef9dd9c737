//! Trees that a pod makes hard to measure or remove.

use std::fs;
use std::path::{Path, PathBuf};

use mesolet_integration::{Machine, Runtime, wait_for};
use nix::fcntl::{OFlag, open, openat};
use nix::sys::stat::{Mode, mkdirat};
use serde_json::{Value, json};

use super::site::Site;

const PODS: &str = "/var/lib/kubelet/pods";

fn with_volume(empty_dir: Value, script: &str) -> Value {
    let mounts = json!([{"name": "v", "mountPath": "/v"}]);
    json!({"volumes": [{"name": "v", "emptyDir": empty_dir}], "containers": [{"sh": script, "volumeMounts": mounts}]})
}

/// Waits until the pod runs.
fn volume_of(site: &Site<'_>, pod: &str) -> PathBuf {
    site.expect(pod, json!({"phase": "Running"}));
    Path::new(PODS).join(site.uid(pod)).join("volumes/kubernetes.io~empty-dir/v")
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
fn a_tree_100_000_deep_goes_with_its_pod_and_the_kubelet_runs_on() {
    let machine = Machine::start(Runtime::Cri);
    let site = Site::start(&machine, &[]);
    site.run("deep", with_volume(json!({}), "exec sleep 3600"));
    nest(&volume_of(&site, "deep"), 100_000);
    site.delete("deep");
    site.process().wait_until("the pod's files to go", || fs::read_dir(PODS).unwrap().next().is_none());
    site.wait_until_gone("deep");
}

#[test]
fn files_past_path_max_and_those_that_the_kubelet_mounts_count_towards_limits() {
    let machine = Machine::start(Runtime::Cri);
    let site = Site::start(&machine, &["--volume-stats-agg-period=200ms"]);
    site.run("hidden", with_volume(json!({"sizeLimit": "1Mi"}), "exec sleep 3600"));
    for (name, file) in [("hosts", "/etc/hosts"), ("message", "/dev/termination-log")] {
        let script = format!("head -c 2000000 /dev/zero >{file}; exec sleep 3600");
        site.run(name, json!({"containers": [{"sh": script, "resources": {"limits": {"ephemeral-storage": "1Mi"}}}]}));
    }
    let bottom = nest(&volume_of(&site, "hidden"), 3000);
    let file = openat(&bottom, "f", OFlag::O_CREAT | OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::S_IRWXU).unwrap();
    std::io::Write::write_all(&mut fs::File::from(file), &vec![1; 2 << 20]).unwrap();
    site.expect("hidden", json!({"reason": "Evicted", "message": "~Usage of EmptyDir volume \"v\" exceeds"}));
    for name in ["hosts", "message"] {
        site.expect(name, json!({"reason": "Evicted", "message": "~Pod ephemeral local storage usage exceeds"}));
    }
}

#[test]
fn a_removal_that_a_crash_cut_short_is_finished_by_the_next_kubelet() {
    let machine = Machine::start(Runtime::Cri);
    Site::start(&machine, &[]).crash();
    let trash = Path::new(PODS).join(".mesolet-trash-0123456789abcdef");
    fs::create_dir(&trash).unwrap();
    nest(&trash, 3000);
    let _site = Site::start(&machine, &[]);
    wait_for("the trash to go", || !trash.exists());
}

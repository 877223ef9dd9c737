//! Tells this node's pod directories from those of an upstream kubelet, whose default root directory is the same.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use mesolet_daemon::ignore_not_found;
use mesolet_pod::PodUid;

use crate::crashes::CrashResponse;
use crate::{Crashes, LocalNode, trash};

/// An empty file in each pod directory that mesolet created.
const MARKER: &str = ".mesolet";
/// The upstream kubelet creates this in every pod's directory, and mesolet in none.
const UPSTREAM_POD_ENTRY: &str = "plugins";
/// Files that only the upstream kubelet writes to the root directory. Its other entries prove nothing, because the pods
/// of CSI drivers and device plugins create them too, as `hostPath` volumes.
const UPSTREAM_STATE: [&str; 2] = ["cpu_manager_state", "memory_manager_state"];
const UPSTREAM_SOCKET: &str = "pod-resources/kubelet.sock";

/// Fails if another kubelet uses the root directory, because each would remove the other's pods as orphans. It writes
/// nothing.
pub fn refuse_other_kubelet(root_dir: &Path) -> io::Result<()> {
    let is_new = !LocalNode::exists_in(root_dir);
    let mut pods = list_all(root_dir)?.into_iter().map(|(_, dir)| dir);
    let evidence = (pods.find(|dir| is_upstream_pod_dir(dir) || is_new && !dir.join(MARKER).exists()))
        .or_else(|| UPSTREAM_STATE.iter().map(|name| root_dir.join(name)).find(|file| is_new && file.exists()))
        .or_else(|| Some(root_dir.join(UPSTREAM_SOCKET)).filter(|socket| UnixStream::connect(socket).is_ok()));
    let Some(evidence) = evidence else { return Ok(()) };
    Err(io::Error::other(format!(
        "another kubelet uses {}, as {} shows; give mesolet a --root-dir and a --pod-logs-dir of its own, \
         or remove that kubelet's files if it is gone for good",
        root_dir.display(),
        evidence.display()
    )))
}

/// Creates the pod's directory. It is renamed into place, so it never exists without its marker.
pub(crate) fn create(node: &LocalNode, uid: &PodUid) -> io::Result<()> {
    let dir = node.pod_dir(uid);
    if dir.exists() {
        return if mark_as_own(node, uid) { Ok(()) } else { Err(io::Error::other("it is another kubelet's")) };
    }
    let staged = trash::new_path(node);
    DirBuilder::new().recursive(true).mode(0o750).create(&staged)?;
    File::create(staged.join(MARKER))?;
    fs::rename(staged, dir)
}

/// Marks the directory of a pod that is known to be this node's. Returns false if there is no directory, or if another
/// kubelet created it for the same pod.
pub(crate) fn mark_as_own(node: &LocalNode, uid: &PodUid) -> bool {
    let dir = node.pod_dir(uid);
    let is_own = dir.is_dir() && !is_upstream_pod_dir(&dir);
    if is_own {
        // A disk with no inode left must not keep the pod from running or from being removed.
        _ = File::create_new(dir.join(MARKER));
    }
    is_own
}

/// The pods whose directories show that mesolet created them.
pub(crate) fn list_own(node: &LocalNode) -> io::Result<Vec<PodUid>> {
    Ok(list_all(node.root_dir())?.into_iter().filter(|(_, dir)| is_own(dir)).map(|(uid, _)| uid).collect())
}

/// Whether a pod may still be running, though no kubelet is. A pod's directory stays until its containers are gone.
pub fn may_have_pods(root_dir: &Path) -> bool {
    let crashes = Crashes::read(root_dir);
    let is_removable = |uid| crashes.response(uid) < CrashResponse::LeaveFiles;
    let Ok(pods) = list_all(root_dir) else { return true };
    pods.iter().any(|(uid, dir)| is_own(dir) && is_removable(uid))
}

pub(crate) fn warn_of_others(node: &LocalNode) -> io::Result<()> {
    for (_, dir) in list_all(node.root_dir())?.into_iter().filter(|(_, dir)| !is_own(dir)) {
        tracing::warn!("{} will not be removed: nothing shows that mesolet made it", dir.display());
    }
    Ok(())
}

fn list_all(root_dir: &Path) -> io::Result<Vec<(PodUid, PathBuf)>> {
    let mut found = Vec::new();
    for entry in ignore_not_found(fs::read_dir(LocalNode::pods_dir_in(root_dir)))?.into_iter().flatten() {
        let entry = entry?;
        let uid = entry.file_name().to_str().and_then(|name| PodUid::new(name).ok());
        found.extend(uid.map(|uid| (uid, entry.path())));
    }
    Ok(found)
}

fn is_own(dir: &Path) -> bool {
    dir.join(MARKER).exists() || !is_upstream_pod_dir(dir) && has_0_1_0_layout(dir)
}

fn is_upstream_pod_dir(dir: &Path) -> bool {
    dir.join(UPSTREAM_POD_ENTRY).exists() && !dir.join(MARKER).exists()
}

/// mesolet 0.1.0 wrote no marker, so its directories are recognized by names that upstream does not use. For example,
/// upstream names a termination log by eight hex digits, and mesolet by the restart count.
fn has_0_1_0_layout(dir: &Path) -> bool {
    let entries = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten();
    let names = |below: &str| entries(dir.join(below)).flat_map(|it| entries(it.path())).map(|it| it.file_name());
    ["runtime/resolv.conf", "runtime/network.json"].iter().any(|file| dir.join(file).exists())
        || names("volumes").any(|name| name.as_encoded_bytes().ends_with(b".ready"))
        || names("containers").any(|name| name.len() < 8 && name.as_encoded_bytes().iter().all(u8::is_ascii_digit))
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    fn touch(root: &Path, path: &str) {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "").unwrap();
    }

    #[test]
    fn a_directory_is_recognized_by_its_marker_or_by_the_layout_of_the_first_release() {
        let dir = tempfile::tempdir().unwrap();
        let (node, uid) = (LocalNode::in_dir(dir.path()), |text: &str| PodUid::new(text).unwrap());
        create(&node, &uid("new")).unwrap();
        for file in [
            "old-1/containers/main/12",
            "old-2/volumes/kubernetes.io~empty-dir/v.ready",
            "old-3/runtime/resolv.conf",
            "unknown/volumes/kubernetes.io~empty-dir/v/x.ready",
            "unknown/containers/main/12345678",
            "unknown/etc-hosts",
            "upstream/plugins/kubernetes.io~empty-dir/v/ready",
            "upstream/containers/main/0",
        ] {
            touch(&node.pods_dir(), file);
        }
        let mut found = list_own(&node).unwrap();
        found.sort();
        assert_eq!(found, ["new", "old-1", "old-2", "old-3"].map(uid));
    }

    #[test]
    fn a_node_may_have_pods_while_it_has_a_directory_of_its_own() {
        let dir = tempfile::tempdir().unwrap();
        let node = LocalNode::in_dir(dir.path());
        touch(&node.pods_dir(), "upstream/plugins/x");
        assert!(!may_have_pods(node.root_dir()));
        create(&node, &PodUid::new("own").unwrap()).unwrap();
        assert!(may_have_pods(node.root_dir()));
    }

    #[test]
    fn any_directory_but_an_upstream_kubelets_can_be_marked_as_own() {
        let dir = tempfile::tempdir().unwrap();
        let (node, uid) = (LocalNode::in_dir(dir.path()), |text: &str| PodUid::new(text).unwrap());
        ["unknown/etc-hosts", "upstream/plugins/x"].iter().for_each(|file| touch(&node.pods_dir(), file));
        assert_eq!(["unknown", "upstream", "absent"].map(|it| mark_as_own(&node, &uid(it))), [true, false, false]);
        assert!(list_own(&node).unwrap().contains(&uid("unknown")) && create(&node, &uid("upstream")).is_err());
    }

    #[test]
    fn a_root_directory_is_refused_only_if_it_has_another_kubelets_files() {
        let is_refused = |files: &[&str]| {
            let dir = tempfile::tempdir().unwrap();
            files.iter().for_each(|file| touch(dir.path(), file));
            refuse_other_kubelet(dir.path()).is_err()
        };
        assert!(is_refused(&["pods/u/etc-hosts"]) && is_refused(&["cpu_manager_state"]));
        assert!(is_refused(&["node.json", "pods/u/plugins/x"]));
        assert!(!is_refused(&["pods/u/.mesolet", "plugins/csi/x", "config.json", UPSTREAM_SOCKET]));
        assert!(!is_refused(&["node.json", "pods/u/etc-hosts", "cpu_manager_state"]));
    }

    #[test]
    fn a_root_directory_is_refused_while_another_kubelet_listens_in_it() {
        let dir = tempfile::tempdir().unwrap();
        ["node.json", "pod-resources/x"].iter().for_each(|file| touch(dir.path(), file));
        let _running = UnixListener::bind(dir.path().join(UPSTREAM_SOCKET)).unwrap();
        assert!(refuse_other_kubelet(dir.path()).unwrap_err().to_string().contains("--root-dir"));
    }
}

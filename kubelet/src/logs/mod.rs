//! Container logs, in upstream's format and paths.
//!
//! - `format`: decodes records.
//! - `read`: reads and follows a log across rotations; `dir_watcher` wakes it when the log changes.
//! - `rotation`: keeps a log within its size.

mod dir_watcher;
mod format;
mod read;
mod rotation;

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use mesolet_daemon::{ignore_not_found, tree};
use mesolet_pod::{Bytes, NamespacedName, PodUid};
use mesolet_runtime::ContainerId;

pub use self::format::Record;
pub use self::read::follow;
pub(crate) use self::read::{read, tail};
pub(crate) use self::rotation::rotate;
use crate::LocalNode;

const MAX_FILE_NAME_LENGTH: usize = 255;
/// The marker is an empty file in a pod's log directory. Its name is this prefix and the node's key.
const MARKER_PREFIX: &str = ".mesolet-";

pub(crate) fn pod_dir(node: &LocalNode, pod: &NamespacedName, uid: &PodUid) -> PathBuf {
    node.options.pod_logs_dir.join(file_name(&format!("{}_{}", pod.namespace, pod.name), &format!("_{uid}")))
}

/// `POD_DIR/CONTAINER/ATTEMPT.log`. The caller creates its directory.
pub(crate) fn path(node: &LocalNode, pod: &NamespacedName, uid: &PodUid, container: &str, attempt: u32) -> PathBuf {
    pod_dir(node, pod, uid).join(container).join(format!("{attempt}.log"))
}

/// Creates the link that log shippers read.
pub(crate) fn link(
    node: &LocalNode,
    pod: &NamespacedName,
    container: &str,
    id: &ContainerId,
    log: &Path,
) -> io::Result<()> {
    let dir = &node.options.container_logs_dir;
    let link = dir.join(file_name(&format!("{}_{}_{container}", pod.name, pod.namespace), &format!("-{id}.log")));
    match fs::create_dir_all(dir).and_then(|()| std::os::unix::fs::symlink(log, &link)) {
        Err(error) if !link.is_symlink() => Err(io::Error::new(error.kind(), format!("{}: {error}", link.display()))),
        _ => Ok(()),
    }
}

/// Truncates `start` to fit a file name, because a pod's name alone may be too long. `end` makes the name unique.
fn file_name(start: &str, end: &str) -> String {
    format!("{}{end}", &start[..start.floor_char_boundary(MAX_FILE_NAME_LENGTH.saturating_sub(end.len()))])
}

/// Several kubelets on a machine may share the logs directory, so each node marks the directories that it uses.
pub(crate) fn create_pod_dir(node: &LocalNode, dir: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o755).create(dir)?;
    fs::write(marker(node, dir), "")
}

fn marker(node: &LocalNode, dir: &Path) -> PathBuf {
    dir.join(format!("{MARKER_PREFIX}{}", node.key()))
}

/// Removes a pod's logs and the links to them, unless another node uses them too. Logs with no marker are from mesolet
/// 0.1.0 if this node has the pod's directory, which is created before them. Otherwise they are another kubelet's.
pub(crate) fn remove_pod(node: &LocalNode, uid: &PodUid, has_pod_dir: bool) -> io::Result<()> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    for dir in entries(&node.options.pod_logs_dir)?.filter(|dir| name(dir).ends_with(&format!("_{uid}"))) {
        let own_marker = marker(node, &dir);
        if entries(&dir)?.any(|file| file != own_marker && name(&file).starts_with(MARKER_PREFIX)) {
            ignore_not_found(fs::remove_file(own_marker))?;
        } else if has_pod_dir || own_marker.exists() {
            remove_links(node, |log| log.starts_with(&dir))?;
            tree::remove(&dir)?;
        }
    }
    Ok(())
}

/// Removes the log of one run of a container, rotated files and link included.
pub(crate) fn remove(node: &LocalNode, log: &Path) -> io::Result<()> {
    remove_links(node, |target| target == log)?;
    rotation::all_files(log).try_for_each(|file| ignore_not_found(fs::remove_file(file)).map(drop))
}

/// The size of the log of one run of a container, rotated files included.
pub(crate) fn size(log: &Path) -> Bytes {
    Bytes(rotation::all_files(log).filter_map(|file| fs::metadata(file).ok()).map(|file| file.len()).sum())
}

pub(crate) fn is_gone(log: &Path) -> bool {
    !log.exists() && rotation::rotated(log).is_empty()
}

fn remove_links(node: &LocalNode, is_removed: impl Fn(&Path) -> bool) -> io::Result<()> {
    let links = entries(&node.options.container_logs_dir)?;
    let mut links = links.filter(|link| fs::read_link(link).is_ok_and(|target| is_removed(&target)));
    links.try_for_each(|link| ignore_not_found(fs::remove_file(link)).map(drop))
}

fn entries(dir: &Path) -> io::Result<impl Iterator<Item = PathBuf>> {
    Ok(ignore_not_found(fs::read_dir(dir))?.into_iter().flatten().flatten().map(|entry| entry.path()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(node: &LocalNode, name: &str, uid: &str, attempt: u32) -> PathBuf {
        let pod = NamespacedName { namespace: "shop".to_owned(), name: name.to_owned() };
        let log = path(node, &pod, &PodUid::new(uid).unwrap(), "main", attempt);
        fs::create_dir_all(log.parent().unwrap()).unwrap();
        fs::write(&log, "12345").unwrap();
        for _again in 0..2 {
            link(node, &pod, "main", &ContainerId(format!("{uid}{attempt}")), &log).unwrap();
        }
        log
    }

    #[test]
    fn removing_a_run_or_a_pod_removes_only_its_logs_and_links() {
        let dir = tempfile::tempdir().unwrap();
        let node = LocalNode::in_dir(dir.path());
        let (first, second) = (write(&node, "web", "u", 1), write(&node, "web", "u", 10));
        assert_eq!(first, dir.path().join("log/pods/shop_web_u/main/1.log"));
        assert_eq!(fs::read_link(dir.path().join("log/containers/web_shop_main-u1.log")).unwrap(), first);
        let longest_name = write(&node, &"x".repeat(253), "uu", 0);
        let links = || entries(&node.options.container_logs_dir).unwrap().count();

        fs::write(first.with_extension("log.20260102-030405"), "678").unwrap();
        assert_eq!(size(&first), Bytes(8));
        remove(&node, &first).unwrap();
        assert_eq!((size(&first), size(&second), links()), (Bytes(0), Bytes(5), 2));
        remove_pod(&node, &PodUid::new("u").unwrap(), true).unwrap();
        assert_eq!((second.exists(), longest_name.exists(), links()), (false, true, 1));
        remove_pod(&node, &PodUid::new("uu").unwrap(), true).unwrap();
        assert_eq!((longest_name.exists(), links()), (false, 0));
    }

    #[test]
    fn logs_that_another_kubelet_keeps_under_the_same_uid_stay() {
        let (dir, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (node, mut other, uid) =
            (LocalNode::in_dir(dir.path()), LocalNode::in_dir(elsewhere.path()), PodUid::new("u").unwrap());
        other.options = node.options.clone();
        let log = write(&node, "web", "u", 0);
        remove_pod(&node, &uid, false).unwrap();
        [&node, &other].into_iter().for_each(|node| create_pod_dir(node, log.ancestors().nth(2).unwrap()).unwrap());
        remove_pod(&node, &uid, true).unwrap();
        assert!(log.exists());
        remove_pod(&other, &uid, false).unwrap();
        assert!(!log.exists());
    }
}

//! Deletes a pod's files without making anything wait for a large directory tree.
//!
//! A tree is first renamed to `pods/.mesolet-trash-*`. If deleting it takes more than a moment, a background thread
//! continues. If this process ends first, the next one that opens the node finishes.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, io};

use mesolet_daemon::{crash, ignore_not_found, tree};
use mesolet_pod::PodUid;

use crate::crashes::CrashResponse;
use crate::sync::lock;
use crate::{Crashes, LocalNode};

const PREFIX: &str = ".mesolet-trash-";
/// How long the caller spends deleting a tree. Nearly all trees are gone by then.
const FOREGROUND_TIMEOUT: Duration = Duration::from_secs(1);

static THREAD_IS_RUNNING: AtomicBool = AtomicBool::new(false);
static EMPTYING: Mutex<()> = Mutex::new(());

/// An unused path in the trash. It ends with the UID of the pod being handled, so that a crash during the deletion can
/// be traced to that pod.
pub(crate) fn new_path(node: &LocalNode) -> PathBuf {
    node.pods_dir().join(format!("{PREFIX}{:016x}_{}", fastrand::u64(..), crash::current_scope()))
}

/// Afterwards nothing exists at `path`. It blocks. The caller must have unmounted everything below `path`.
pub(crate) fn discard(node: &LocalNode, path: &Path) -> io::Result<()> {
    let (moved, start) = (new_path(node), Instant::now());
    match ignore_not_found(fs::rename(path, &moved)) {
        Ok(None) => {}
        Ok(Some(())) if tree::remove_until(&moved, &|| start.elapsed() > FOREGROUND_TIMEOUT).is_ok() => {}
        Ok(Some(())) => empty_in_background(node),
        // A full disk may have no room for the new name.
        Err(_) => tree::remove(path)?,
    }
    Ok(())
}

/// Nothing waits for the thread, since the process may safely exit at any point of a deletion.
pub(crate) fn empty_in_background(node: &LocalNode) {
    let root = node.root_dir().to_owned();
    if contents(&root).is_empty() || THREAD_IS_RUNNING.swap(true, Ordering::SeqCst) {
        return;
    }
    let work = move || {
        if let Err(error) = empty_trash(&root) {
            tracing::warn!("could not remove a pod's files, and will try again: {error}");
        }
        THREAD_IS_RUNNING.store(false, Ordering::SeqCst);
    };
    if std::thread::Builder::new().name("trash".to_owned()).spawn(work).is_err() {
        THREAD_IS_RUNNING.store(false, Ordering::SeqCst);
    }
}

/// Whether the background thread is freeing disk space.
pub(crate) fn is_being_emptied() -> bool {
    THREAD_IS_RUNNING.load(Ordering::SeqCst)
}

/// Finishes removing the files of pods that are gone, however long that takes. The node's directory need not be locked.
pub fn empty_trash(root_dir: &Path) -> io::Result<()> {
    let _one_at_a_time = lock(&EMPTYING);
    loop {
        let trees = contents(root_dir);
        if trees.is_empty() {
            return Ok(());
        }
        let remove =
            |path: &PathBuf| crash::sync_scope(owner(path).as_ref().map_or("", PodUid::as_str), || tree::remove(path));
        Vec::from_iter(trees.iter().map(remove)).into_iter().collect::<io::Result<()>>()?;
    }
}

fn owner(tree: &Path) -> Option<PodUid> {
    PodUid::new(tree.file_name()?.to_str()?.split_once('_')?.1).ok()
}

/// The trees in the trash, except those whose deletion has crashed mesolet.
fn contents(root_dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(LocalNode::pods_dir_in(root_dir)).into_iter().flatten().flatten();
    let is_trash = |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes());
    let crashes = Crashes::read(root_dir);
    let is_safe = |tree: &PathBuf| owner(tree).is_none_or(|uid| crashes.response(&uid) < CrashResponse::LeaveFiles);
    entries.filter(is_trash).map(|entry| entry.path()).filter(is_safe).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_tree_whose_deletion_keeps_crashing_is_skipped() {
        let dir = tempfile::tempdir().unwrap();
        let node = LocalNode::in_dir(dir.path());
        let trees = ["bad", "good", ""].map(|uid| crash::sync_scope(uid, || new_path(&node)));
        trees.iter().for_each(|tree| fs::create_dir(tree).unwrap());
        let history = json!({"times": vec![jiff::Timestamp::now(); 3], "cause": "SIGSEGV"});
        let record = json!({"version": 1, "pods": {"bad": history}});
        fs::write(node.root_dir().join("crashes.json"), record.to_string()).unwrap();
        empty_trash(node.root_dir()).unwrap();
        assert_eq!(trees.map(|tree| tree.exists()), [true, false, false]);
    }
}

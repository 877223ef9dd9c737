use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixListener;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{CWD, FileType, mkdirat, mknodat, openat};

use super::*;

const NONE: Option<&str> = None;

/// Runs on a small stack, in a tmpfs that is mounted in a namespace of its own, and so goes whatever is left in it.
fn in_tmpfs(test: impl FnOnce(&Path) + Send) {
    let dir = tempfile::tempdir().unwrap();
    let run = || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
        mount(Some("tmpfs"), dir.path(), Some("tmpfs"), MsFlags::empty(), Some("nr_inodes=0")).unwrap();
        test(dir.path());
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new().stack_size(256 << 10).spawn_scoped(scope, run).unwrap().join().unwrap();
    });
}

/// Makes `root/d/d/…`, with these files in each `d`.
fn nest(root: &Path, depth: usize, files: &[&str]) {
    fs::create_dir_all(root).unwrap();
    let mut at = open_directory(root, OFlags::RDONLY).unwrap();
    for _ in 0..depth {
        mkdirat(&at, "d", Mode::RWXU).unwrap();
        at = openat(&at, "d", OFlags::DIRECTORY, Mode::empty()).unwrap();
        files.iter().for_each(|file| mknodat(&at, *file, FileType::RegularFile, Mode::RUSR, 0).unwrap());
    }
}

fn inodes(root: &Path) -> Vec<u64> {
    let mut found = Vec::new();
    walk(root, &|| false, |_, file| found.push(file.ino())).unwrap();
    found
}

fn inode(path: &Path) -> u64 {
    fs::symlink_metadata(path).unwrap().ino()
}

fn open_on_device(device: u64) -> usize {
    let open = fs::read_dir("/proc/self/fd").unwrap().flatten();
    open.filter(|file| fs::metadata(file.path()).is_ok_and(|file| file.dev() == device)).count()
}

#[test]
fn a_tree_40_000_deep_is_walked_with_few_descriptors_and_removed() {
    in_tmpfs(|dir| {
        let root = dir.join("root");
        nest(&root, 40_000, &[]);
        let (mut count, mut most_open) = (0, 0);
        let look = |_: &File, found: &Metadata| {
            if count % 5000 == 0 {
                most_open = most_open.max(open_on_device(found.dev()));
            }
            count += 1;
        };
        walk(&root, &|| false, look).unwrap();
        assert!(count == 40_001 && (8..50).contains(&most_open), "{count} entries, {most_open} descriptors");
        remove(&root).unwrap();
        assert!(!root.exists());
    });
}

#[test]
fn each_entry_of_a_branching_tree_is_visited_once_and_the_root_last() {
    let check = |dir: &Path| {
        let root = dir.join("root");
        for branch in 0..20 {
            nest(&root.join(format!("a/b/c/{branch}")), 1 + branch * 15, &["before", "z"]);
        }
        let (found, expected) = (inodes(&root), 4 + (0..20).map(|branch| 4 + branch * 45).sum::<usize>());
        assert_eq!((found.len(), BTreeSet::from_iter(&found).len()), (expected, expected));
        assert_eq!(found.last(), Some(&inode(&root)));
        remove(&root).unwrap();
        assert!(!root.exists());
    };
    in_tmpfs(check);
    check(tempfile::tempdir().unwrap().path());
}

#[test]
fn past_the_greatest_depth_the_rest_is_visited_and_the_error_says_so() {
    in_tmpfs(|dir| {
        nest(dir, 30, &["file"]);
        let (root, mut count) = (open_directory(dir, OFlags::RDONLY).unwrap(), 0);
        let mut visit = |_: &Entry<'_>| {
            count += 1;
            Ok(())
        };
        let error = traverse(root, 20, &|| false, &mut |_, _| true, &mut visit).unwrap_err();
        assert_eq!((error.kind(), count), (io::ErrorKind::InvalidFilename, 41));
    });
}

#[test]
fn links_pipes_and_sockets_are_visited_and_removed_as_themselves() {
    in_tmpfs(|dir| {
        let (root, outside) = (dir.join("root"), dir.join("outside"));
        nest(&outside, 1, &["precious"]);
        fs::create_dir(&root).unwrap();
        symlink(&outside, root.join("out")).unwrap();
        symlink("loop", root.join("loop")).unwrap();
        mknodat(CWD, root.join("pipe"), FileType::Fifo, Mode::RWXU, 0).unwrap();
        UnixListener::bind(root.join("socket")).unwrap();
        let expected = ["out", "loop", "pipe", "socket", ""].map(|name| inode(&root.join(name)));
        assert_eq!(BTreeSet::from_iter(inodes(&root)), expected.into());

        symlink(&outside, dir.join("link")).unwrap();
        for path in ["root", "link", "absent", "absent/below"] {
            remove(&dir.join(path)).unwrap();
        }
        assert_eq!((fs::read_dir(dir).unwrap().count(), inodes(&outside).len()), (1, 3));
    });
}

#[test]
fn a_bind_mount_of_the_same_file_system_is_neither_entered_nor_emptied() {
    in_tmpfs(|dir| {
        let (root, outside) = (dir.join("root"), dir.join("outside"));
        nest(&outside, 1, &["precious"]);
        nest(&root, 2, &["file", "other"]);
        for (source, point) in [("d", "d/d"), ("d/precious", "d/file")] {
            mount(Some(&outside.join(source)), &root.join(point), NONE, MsFlags::MS_BIND, NONE).unwrap();
        }
        assert_eq!(inodes(&root), ["d/other", "d", ""].map(|name| inode(&root.join(name))));
        let parent = open_directory(&root.join("d"), OFlags::RDONLY).unwrap();
        let opens = |name| Entry { parent: parent.as_fd(), name }.open_and_compare_mounts(OFlags::PATH).unwrap();
        assert_eq!([c"d", c"file", c"other"].map(|name| opens(name).is_some()), [false, false, true]);

        for path in [root.clone(), root.join("d/d")] {
            assert!(remove(&path).unwrap_err().to_string().ends_with("is a mount point"));
        }
        assert!(outside.join("d/precious").exists() && !root.join("d/other").exists());
    });
}

#[test]
fn a_directory_that_is_moved_away_meanwhile_does_not_lead_out_of_the_tree() {
    in_tmpfs(|dir| {
        let (root, outside) = (dir.join("root"), dir.join("outside"));
        nest(&outside, 1, &["precious"]);
        let (foreign, mut found) = (inodes(&outside), Vec::new());
        nest(&root, 100, &["file"]);
        let (moving, deepest) = (root.join("d/".repeat(42) + "d"), inode(&root.join("d/".repeat(100))));
        let kept = inode(&root.join("d/".repeat(42)));
        let look = |_: &File, file: &Metadata| {
            if file.ino() == deepest {
                fs::rename(&moving, outside.join("moved")).unwrap();
                symlink(&outside, &moving).unwrap();
            }
            found.push(file.ino());
        };
        walk(&root, &|| false, look).unwrap();
        assert!(found.contains(&kept) && foreign.iter().all(|inode| !found.contains(inode)));
    });
}

#[test]
fn a_removal_that_was_stopped_can_be_finished() {
    in_tmpfs(|dir| {
        let (root, steps) = (dir.join("root"), Cell::new(0));
        nest(&root, 1000, &["file"]);
        let stopped = remove_until(&root, &|| steps.replace(steps.get() + 1) >= 900);
        assert_eq!(stopped.unwrap_err().kind(), io::ErrorKind::Interrupted);
        remove(&root).unwrap();
        assert_eq!(fs::read_dir(dir).unwrap().count(), 0);
    });
}

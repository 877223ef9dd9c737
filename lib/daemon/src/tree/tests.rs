use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixListener;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{CWD, FileType, fstat, mkdirat, mknodat, openat};

use super::*;

const NONE: Option<&str> = None;

/// Runs on a small stack, which recursion would overflow, and in a tmpfs, where deep trees are quick to make.
fn in_tmpfs(test: impl FnOnce(&Path) + Send) {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap().keep();
    let outcome = std::thread::scope(|scope| {
        std::thread::Builder::new().stack_size(256 << 10).spawn_scoped(scope, || test(&dir)).unwrap().join()
    });
    remove(&dir).unwrap();
    outcome.unwrap();
}

/// Makes `root/d/d/…`, with these files in each `d`. Returns the inodes of the directories.
fn nest(root: &Path, depth: usize, files: &[&str]) -> BTreeSet<u64> {
    fs::create_dir_all(root).unwrap();
    let mut at = open_directory(root, OFlags::RDONLY).unwrap();
    let mut directories = BTreeSet::new();
    for _ in 0..depth {
        mkdirat(&at, "d", Mode::RWXU).unwrap();
        at = openat(&at, "d", OFlags::DIRECTORY, Mode::empty()).unwrap();
        files.iter().for_each(|file| mknodat(&at, *file, FileType::RegularFile, Mode::RUSR, 0).unwrap());
        directories.insert(fstat(&at).unwrap().st_ino);
    }
    directories
}

fn inodes(root: &Path) -> Vec<u64> {
    let mut found = Vec::new();
    walk(root, &|| false, |_, file| found.push(file.ino())).unwrap();
    found
}

fn inode(path: &Path) -> u64 {
    fs::symlink_metadata(path).unwrap().ino()
}

fn count_open(device: u64, inodes: &BTreeSet<u64>) -> usize {
    let open = fs::read_dir("/proc/self/fd").unwrap().flatten();
    open.filter(|file| fs::metadata(file.path()).is_ok_and(|file| file.dev() == device && inodes.contains(&file.ino())))
        .count()
}

/// At this depth a path is longer than `PATH_MAX`, and any recursion overflows the test's stack.
#[test]
fn a_tree_5000_deep_is_walked_with_few_descriptors_and_removed() {
    in_tmpfs(|dir| {
        let root = dir.join("root");
        let directories = nest(&root, 5000, &[]);
        let (mut count, mut most_open) = (0, 0);
        let visit = |_: &File, found: &Metadata| {
            if count % 500 == 0 {
                most_open = most_open.max(count_open(found.dev(), &directories));
            }
            count += 1;
        };
        walk(&root, &|| false, visit).unwrap();
        assert!(count == 5001 && (8..50).contains(&most_open), "{count} entries, {most_open} descriptors");
        remove(&root).unwrap();
        assert!(!root.exists());
    });
}

#[test]
fn few_ancestors_stay_open_at_any_depth() {
    for depth in [5000, 40_000, MAX_DEPTH - 1, MAX_DEPTH] {
        let open = (0..depth).filter(|&ancestor| traversal::stays_open(ancestor, depth)).count();
        assert!((8..=44).contains(&open), "{open} descriptors at depth {depth}");
    }
}

#[test]
fn each_entry_of_a_branching_tree_is_visited_once_and_the_root_last() {
    let check = |dir: &Path, branches: &[usize]| {
        let root = dir.join("root");
        for branch in branches {
            nest(&root.join(format!("a/b/c/{branch}")), 1 + branch * 15, &["before", "z"]);
        }
        let (found, expected) = (inodes(&root), 4 + branches.iter().map(|branch| 4 + branch * 45).sum::<usize>());
        assert_eq!((found.len(), BTreeSet::from_iter(&found).len()), (expected, expected));
        assert_eq!(found.last(), Some(&inode(&root)));
        remove(&root).unwrap();
        assert!(!root.exists());
    };
    in_tmpfs(|dir| check(dir, &Vec::from_iter(0..20)));
    // A disk has other directory offsets than a tmpfs, and is much slower.
    check(tempfile::tempdir().unwrap().path(), &[0, 1, 2, 18]);
}

#[test]
fn a_tree_past_the_maximum_depth_is_visited_down_to_it_and_is_an_error() {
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
        nest(&outside, 1, &["kept"]);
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
fn as_root_a_bind_mount_of_the_same_file_system_is_neither_entered_nor_emptied() {
    in_tmpfs(|dir| {
        unshare(CloneFlags::CLONE_NEWNS).expect("a mount namespace needs root");
        // The mounts vanish with this thread's namespace.
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
        let (root, outside) = (dir.join("root"), dir.join("outside"));
        nest(&outside, 1, &["kept"]);
        nest(&root, 2, &["file", "other"]);
        for (source, point) in [("d", "d/d"), ("d/kept", "d/file")] {
            mount(Some(&outside.join(source)), &root.join(point), NONE, MsFlags::MS_BIND, NONE).unwrap();
        }
        assert_eq!(inodes(&root), ["d/other", "d", ""].map(|name| inode(&root.join(name))));
        let parent = open_directory(&root.join("d"), OFlags::RDONLY).unwrap();
        let opens = |name| Entry { parent: parent.as_fd(), name }.open_and_compare_mounts(OFlags::PATH).unwrap();
        assert_eq!([c"d", c"file", c"other"].map(|name| opens(name).is_some()), [false, false, true]);

        for path in [root.clone(), root.join("d/d")] {
            assert!(remove(&path).unwrap_err().to_string().ends_with("is a mount point"));
        }
        assert!(outside.join("d/kept").exists() && !root.join("d/other").exists());
    });
}

#[test]
fn a_directory_that_is_moved_during_the_walk_does_not_lead_out_of_the_tree() {
    in_tmpfs(|dir| {
        let (root, outside) = (dir.join("root"), dir.join("outside"));
        nest(&outside, 1, &["kept"]);
        let (foreign, mut found) = (inodes(&outside), Vec::new());
        nest(&root, 100, &["file"]);
        let (moving, deepest) = (root.join("d/".repeat(42) + "d"), inode(&root.join("d/".repeat(100))));
        let kept = inode(&root.join("d/".repeat(42)));
        let visit = |_: &File, file: &Metadata| {
            if file.ino() == deepest {
                fs::rename(&moving, outside.join("moved")).unwrap();
                symlink(&outside, &moving).unwrap();
            }
            found.push(file.ino());
        };
        walk(&root, &|| false, visit).unwrap();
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

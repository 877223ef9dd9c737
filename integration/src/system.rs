//! Reads processes, mounts and directory trees from the kernel.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// A live process, as `/proc` shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessInfo {
    pub pid: i32,
    pub parent: i32,
    /// Empty for a zombie.
    pub args: Vec<String>,
}

impl ProcessInfo {
    /// `None` if the process has gone.
    pub(crate) fn read(pid: i32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let parent = stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
        Some(Self { pid, parent, args: proc_strings(pid, "cmdline")? })
    }

    pub fn has_arg(&self, arg: &str) -> bool {
        self.args.iter().any(|own| own == arg)
    }

    /// Whether this is the executor's top process. Its child and its warden have a `--role`.
    pub fn is_supervisor(&self) -> bool {
        self.has_arg("executor") && !self.args.iter().any(|arg| arg.starts_with("--role"))
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid), signal).unwrap();
    }
}

pub(crate) fn all_pids() -> impl Iterator<Item = i32> {
    entries(Path::new("/proc")).filter_map(|path| path.file_name()?.to_str()?.parse().ok())
}

/// The NUL-separated strings of `/proc/PID/cmdline` or `/proc/PID/environ`.
pub(crate) fn proc_strings(pid: i32, file: &str) -> Option<Vec<String>> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect())
}

/// The mount points in the calling thread's mount namespace.
pub(crate) fn mount_points() -> BTreeSet<String> {
    let table = fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
    table.lines().filter_map(|line| line.split(' ').nth(4)).map(str::to_owned).collect()
}

/// Everything below the directory, following no link. The depth is limited, because some tests make very deep trees.
pub(crate) fn walk(directory: &Path) -> Vec<PathBuf> {
    let below = |path: PathBuf| {
        let mut found = if path.is_symlink() || path.components().count() > 40 { Vec::new() } else { walk(&path) };
        found.push(path);
        found
    };
    entries(directory).flat_map(below).collect()
}

/// Empty if the directory cannot be read.
pub(crate) fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

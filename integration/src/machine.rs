//! The isolated machine that one test runs on: its directory, its commands, and its removal.

use std::borrow::BorrowMut;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::{env, thread};

use serde_json::Value;

use crate::checks::Checks;
use crate::namespaces::Namespaces;
use crate::process::{Output, Process};
use crate::real_mesos::RealMesos;
use crate::runtime::{Runtime, remove_docker_containers};
use crate::settings::{binary_under_test, check_filter, search_path, uses_systemd};
use crate::{image, system};

const LINES_SHOWN: usize = 60;
/// containerd logs an error for every question about a container that has gone.
const DAEMON_LINES_SHOWN: usize = 8;

/// The isolated environment of one test. The thread that creates a machine is inside its namespaces until the machine
/// is dropped, which removes its processes, cgroups and files.
pub struct Machine {
    directory: PathBuf,
    cgroup_root: String,
    pub(crate) runtime: Option<Runtime>,
    pub(crate) daemon: Mutex<Option<Process>>,
    /// The host's namespaces, to return to. `None` if the machine has no namespaces of its own.
    pub(crate) host: Option<Namespaces>,
    /// The address of a Mesos that is not the test's own.
    pub(crate) master: Option<String>,
    pub(crate) real_mesos: OnceLock<RealMesos>,
    /// The real master and agent that serve each `run` with no `--master`.
    pub(crate) mesos_for_runs: OnceLock<[Option<Process>; 2]>,
    /// Whether the test has killed the Mesos agent and not started it again.
    pub(crate) agent_killed: AtomicBool,
    pub(crate) initial_mounts: BTreeSet<String>,
    /// The processes that the test itself started, which do not count as leaks.
    pub(crate) spawned: Mutex<BTreeSet<i32>>,
    /// containerd's labels by container ID. They never change, and reading them costs a process for each container.
    pub(crate) container_labels: Mutex<BTreeMap<String, Value>>,
    checks: Checks,
    counter: AtomicUsize,
    /// Runs `cleanup.sh`, which removes the machine even if the test process is killed.
    cleanup: Child,
}

impl Machine {
    /// A machine with namespaces of its own, where no container runtime answers.
    pub fn without_runtime() -> Self {
        // Fetch the image now: the host's Docker cannot be reached from inside the machine.
        image::archive();
        Self::new(true)
    }

    /// A machine in the host's namespaces and on the host's Docker, which the test must not kill or freeze.
    pub fn on_host() -> Self {
        let mut machine = Self::new(false);
        machine.runtime = Some(Runtime::Docker);
        machine
    }

    fn new(isolated: bool) -> Self {
        // Not below TMPDIR, which may be long or hidden: the paths of sockets in here must stay short.
        let draft = tempfile::Builder::new().prefix("mesolet-test-").tempdir_in("/tmp").unwrap();
        fs::set_permissions(&draft, Permissions::from_mode(0o755)).unwrap();
        for folder in ["bin", "home", "logs", "tmp"] {
            fs::create_dir(draft.path().join(folder)).unwrap();
        }
        let namespaces = isolated.then(|| Namespaces::create(draft.path()));
        let directory = draft.keep();
        let name = directory.file_name().unwrap().to_str().unwrap();
        // In a slice's name, a dash would mean a level.
        let cgroup_root =
            if uses_systemd() { format!("/{}.slice", name.replace('-', "_")) } else { format!("/{name}") };
        let cleanup = Command::new("bash")
            .args(["-c", include_str!("cleanup.sh"), "cleanup"])
            .args([directory.to_str().unwrap(), &cgroup_root, &std::process::id().to_string()])
            .stdin(Stdio::piped())
            .stdout(namespaces.as_ref().map_or_else(Stdio::null, |own| own.mounts.try_clone().unwrap().into()))
            .process_group(0)
            .spawn()
            .unwrap();
        let host = namespaces.map(|own| {
            let host = Namespaces::current();
            own.enter();
            host
        });
        Self {
            directory,
            cgroup_root,
            runtime: None,
            daemon: Mutex::default(),
            host,
            master: None,
            real_mesos: OnceLock::new(),
            mesos_for_runs: OnceLock::new(),
            agent_killed: AtomicBool::new(false),
            initial_mounts: system::mount_points(),
            spawned: Mutex::default(),
            container_labels: Mutex::default(),
            checks: Checks::new(check_filter()),
            counter: AtomicUsize::new(0),
            cleanup,
        }
    }

    /// Runs one named check. If it fails, the test goes on, and fails at its end with the names of the failed checks.
    ///
    /// `CHECK=TEXT` skips the checks whose names lack that text. So nothing after a check may depend on its having run.
    pub fn check(&self, name: &str, body: impl FnOnce()) {
        self.checks.check(name, body);
    }

    /// Names the code from here to the next step, in a sequence where each part builds on the one before. A failure
    /// ends the test, and is reported with the name of its step.
    pub fn step(&self, name: &str) {
        self.checks.step(name);
    }

    pub(crate) fn test_has_failed(&self) -> bool {
        thread::panicking() || self.checks.any_failed()
    }

    pub fn runtime(&self) -> Runtime {
        self.runtime.expect("this machine has no runtime")
    }

    /// The directory for the test's own files. It is on disk, at the same path inside and outside the machine.
    pub fn dir(&self) -> &Path {
        &self.directory
    }

    /// The `--cgroup-root` of every command, such as `/mesolet-test-x1y2z3`.
    pub fn cgroup_root(&self) -> &str {
        &self.cgroup_root
    }

    /// Replaces a file below [`Self::dir`] atomically, making its folders.
    pub fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.directory.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        mesolet_daemon::atomic_file::write_unsynced(&path, contents.as_ref(), 0o644).unwrap();
        path
    }

    /// A command with a clean environment, which inherits only `PATH`, the logging variables and `GOGC`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", search_path()).current_dir(&self.directory).stdin(Stdio::null());
        command.env("HOME", self.directory.join("home")).env("TMPDIR", self.directory.join("tmp"));
        command.env("MESOLET_CGROUP_ROOT", &self.cgroup_root);
        command.envs(
            ["MESOLET_LOG_LEVEL", "RUST_BACKTRACE", "GOGC"]
                .into_iter()
                .filter_map(|name| Some((name, env::var_os(name)?))),
        );
        command
    }

    pub fn mesolet(&self, args: &[&str]) -> Command {
        let mut command = self.mesos_client(self.binary());
        command.args(args);
        command
    }

    /// As [`Self::command`], with the credentials that `mesolet` needs for this machine's Mesos.
    pub fn mesos_client(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command(program);
        for (flag, value) in self.real_mesos.get().map(RealMesos::credentials).unwrap_or_default() {
            command.env(format!("MESOLET_{}", flag.to_uppercase().replace('-', "_")), value);
        }
        command
    }

    /// The machine's own link to the binary, which a build during the test does not change.
    pub fn binary(&self) -> PathBuf {
        let link = self.directory.join("bin/mesolet");
        if !link.exists() {
            install(&binary_under_test(), &link);
        }
        link
    }

    /// Makes another build the machine's [`Self::binary`]. Running processes keep theirs.
    pub fn install(&self, binary: &Path) {
        install(binary, &self.directory.join("bin/mesolet"));
    }

    /// Starts a program in a process group of its own. Its output is captured, and shown if the test fails.
    pub fn spawn(&self, mut command: impl BorrowMut<Command>) -> Process {
        let command = command.borrow_mut();
        let program = Path::new(command.get_program()).file_name().unwrap().display().to_string();
        let process =
            Process::start(command, &self.directory.join(format!("logs/{:03}-{program}", self.next_number())));
        self.spawned.lock().unwrap().insert(process.pid());
        process
    }

    #[track_caller]
    pub fn output(&self, command: impl BorrowMut<Command>) -> Output {
        self.spawn(command).wait()
    }

    pub(crate) fn next_number(&self) -> usize {
        self.counter.fetch_add(1, Ordering::Relaxed)
    }

    /// Prints the last lines of each program's output, and of each executor's `stderr` in its sandbox.
    fn show_logs(&self) {
        let mut files = system::walk(&self.directory);
        files.retain(|path| {
            path.is_file() && (path.starts_with(self.directory.join("logs")) || path.ends_with("stderr"))
        });
        files.sort();
        for path in files {
            let bytes = fs::read(&path).unwrap_or_default();
            let text = String::from_utf8_lossy(&bytes);
            let lines: Vec<&str> = text.lines().collect();
            let daemon = ["-containerd.err", "-dockerd.err"].iter().any(|end| path.to_string_lossy().ends_with(end));
            let shown = if daemon { DAEMON_LINES_SHOWN } else { LINES_SHOWN };
            if !lines.is_empty() {
                eprintln!("--- {}\n{}", path.display(), lines[lines.len().saturating_sub(shown)..].join("\n"));
            }
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if self.test_has_failed() {
            self.show_logs();
        }
        if let Some(host) = &self.host {
            host.enter();
        }
        drop(self.cleanup.stdin.take());
        let removed = self.cleanup.wait().is_ok_and(|status| status.success());
        if self.host.is_none() {
            // The host's Docker still lists containers whose processes are gone.
            remove_docker_containers(&self.cgroup_root);
        }
        let mut failures = self.checks.failures(thread::panicking());
        if !removed {
            failures.push(format!("could not remove all of {}", self.cgroup_root));
        }
        if thread::panicking() {
            eprintln!("{}", failures.join("\n"));
        } else {
            assert!(failures.is_empty(), "{}", failures.join("\n"));
        }
    }
}

fn install(binary: &Path, link: &Path) {
    _ = fs::remove_file(link);
    // Copy in another process. If this one had the file open for writing, a fork on another thread would inherit the
    // descriptor, and running the file would fail with "text file busy".
    let linked = fs::canonicalize(binary).is_ok_and(|binary| {
        fs::hard_link(&binary, link).is_ok() || Command::new("cp").args([&binary, link]).status().unwrap().success()
    });
    assert!(linked, "there is no {}; run `cargo build`, or set MESOLET_BIN", binary.display());
}

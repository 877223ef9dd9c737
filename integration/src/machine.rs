use std::borrow::BorrowMut;
use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::{env, thread};

use crate::daemon::uses_systemd;
use crate::namespaces::Namespaces;
use crate::{Output, Process, RealMesos, Runtime, image, leftovers};

const LINES_SHOWN: usize = 60;
/// containerd logs an error for every question about a container that has gone.
const DAEMON_LINES_SHOWN: usize = 8;

/// What one test runs on. The thread that makes it is inside it until it is dropped, which removes all of it.
pub struct Machine {
    directory: PathBuf,
    cgroup_root: String,
    pub(crate) runtime: Option<Runtime>,
    pub(crate) daemon: Mutex<Option<Process>>,
    /// Where the thread came from; `None` if it never left the host.
    pub(crate) host: Option<Namespaces>,
    /// The address of a Mesos that is not the test's own.
    pub(crate) master: Option<String>,
    pub(crate) real_mesos: OnceLock<RealMesos>,
    /// The real master and agent that serve each `run` with no `--master`.
    pub(crate) for_runs: OnceLock<[Option<Process>; 2]>,
    /// And not started again.
    pub(crate) agent_killed: AtomicBool,
    pub(crate) initial_mounts: BTreeSet<String>,
    /// What the test itself started, and so is no leftover.
    pub(crate) spawned: Mutex<BTreeSet<i32>>,
    files_made: AtomicUsize,
    janitor: Child,
}

impl Machine {
    /// In namespaces of its own, with its own daemon and the test image.
    pub fn start(runtime: Runtime) -> Self {
        let mut machine = Self::without_runtime();
        machine.runtime = Some(runtime);
        machine.start_daemon();
        machine.load_image(image::archive());
        machine.initial_mounts = leftovers::mount_points();
        machine
    }

    /// In namespaces of its own, where no container runtime answers.
    pub fn without_runtime() -> Self {
        // While the host's Docker is still in sight.
        image::archive();
        Self::new(true)
    }

    /// In the host's namespaces and on its Docker, which must not be given faults.
    pub fn on_host() -> Self {
        let mut machine = Self::new(false);
        machine.runtime = Some(Runtime::Docker);
        machine
    }

    /// On the host with the Mesos that `MESOLET_TEST_MASTER` names, if it is set; else a Docker machine.
    pub fn for_any_mesos() -> Self {
        match env::var("MESOLET_TEST_MASTER").ok().filter(|master| !master.is_empty()) {
            None => Self::start(Runtime::Docker),
            master => {
                let mut machine = Self::on_host();
                machine.master = master;
                machine
            }
        }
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
        let janitor = Command::new("bash")
            .args(["-c", include_str!("janitor.sh"), "janitor"])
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
            for_runs: OnceLock::new(),
            agent_killed: AtomicBool::new(false),
            initial_mounts: leftovers::mount_points(),
            spawned: Mutex::default(),
            files_made: AtomicUsize::new(0),
            janitor,
        }
    }

    pub fn runtime(&self) -> Runtime {
        self.runtime.expect("this machine has no runtime")
    }

    /// For the test's own files. It is on disk, at the same path inside and outside.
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

    /// A program with an environment that owes nothing to the developer's but `PATH`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", search_path()).current_dir(&self.directory).stdin(Stdio::null());
        command.env("HOME", self.directory.join("home")).env("TMPDIR", self.directory.join("tmp"));
        command.env("MESOLET_CGROUP_ROOT", &self.cgroup_root);
        command.envs(
            ["MESOLET_LOG_LEVEL", "RUST_BACKTRACE"].into_iter().filter_map(|name| Some((name, env::var_os(name)?))),
        );
        command
    }

    pub fn mesolet(&self, args: &[&str]) -> Command {
        let mut command = self.mesos_client(self.binary());
        command.args(args);
        command
    }

    /// As [`Self::command`], with what a `mesolet` needs to be let in by this machine's Mesos.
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

    /// `mesolet run`, to its end.
    #[track_caller]
    pub fn run(&self, manifest: &str) -> Output {
        self.run_with(manifest, &[])
    }

    #[track_caller]
    pub fn run_with(&self, manifest: &str, flags: &[&str]) -> Output {
        self.spawn_run(manifest, flags).wait()
    }

    pub fn spawn_run(&self, manifest: &str, flags: &[&str]) -> Process {
        let (resources, others): (Vec<&str>, Vec<&str>) = flags.iter().partition(|it| it.starts_with("--resources="));
        let chosen = flags.iter().any(|flag| flag.starts_with("--master"));
        let mesos = if chosen { Vec::new() } else { self.flags_for_run(&resources) };
        // On real Mesos, the size of the agent is not for `run` to say.
        let flags = if mesos.is_empty() { flags } else { &others };
        let mut command = self.mesolet(&["run"]);
        command.arg(self.write(format!("manifests/pod-{}.yaml", self.next_number()), manifest)).args(flags);
        self.spawn(command.args(mesos))
    }

    pub(crate) fn next_number(&self) -> usize {
        self.files_made.fetch_add(1, Ordering::Relaxed)
    }

    /// The ends of all captured output, and of what executors wrote to their sandboxes.
    fn show_logs(&self) {
        let mut files = leftovers::walk(&self.directory);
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
        if thread::panicking() {
            self.show_logs();
        }
        if let Some(host) = &self.host {
            host.enter();
        }
        drop(self.janitor.stdin.take());
        let removed = self.janitor.wait().is_ok_and(|status| status.success());
        if self.host.is_none() {
            self.remove_containers_from_host();
        }
        assert!(removed || thread::panicking(), "could not remove all of {}", self.cgroup_root);
    }
}

/// `MESOLET_BIN`, or else the debug build.
pub fn binary_under_test() -> PathBuf {
    let built = || env::current_exe().unwrap().ancestors().nth(2).unwrap().join("mesolet");
    env::var_os("MESOLET_BIN").map_or_else(built, PathBuf::from)
}

fn install(binary: &Path, link: &Path) {
    _ = fs::remove_file(link);
    // `cp` holds the copy open in a process of its own; held in this one, a fork on another thread would make it
    // "text file busy".
    let linked = fs::canonicalize(binary).is_ok_and(|binary| {
        fs::hard_link(&binary, link).is_ok() || Command::new("cp").args([&binary, link]).status().unwrap().success()
    });
    assert!(linked, "there is no {}; run `cargo build`, or set MESOLET_BIN", binary.display());
}

/// `sudo` and CI runners often leave out the folders that hold `ip` and `dockerd`.
pub(crate) fn search_path() -> OsString {
    // Where `make setup` puts the upstream programs that PATH lacks, or has in another version.
    let mut path = OsString::from("/usr/local/lib/mesolet/bin:");
    path.push(env::var_os("PATH").unwrap_or_default());
    path.push(":/usr/local/sbin:/usr/sbin:/sbin");
    path
}

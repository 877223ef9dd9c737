//! One of the cluster's machines, seen from outside: a set of namespaces, and a directory that says what runs in them.
//!
//! Each has a PID namespace, so killing its first process ends every process in it, and with them its mounts and links.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::{tools, wait};
use crate::{Error, store};

const LINES_SHOWN: usize = 5;

/// What a host's first process does before it starts any part.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Boot {
    /// `None` keeps this machine's name and network.
    pub(super) name: Option<String>,
    /// Sources, each with the path that it covers.
    pub(super) binds: Vec<(PathBuf, PathBuf)>,
    /// Whether it gets an empty `/run`.
    pub(super) own_run: bool,
    /// Directories that must stay in sight, even below those.
    pub(super) kept: Vec<PathBuf>,
}

/// A program that the host keeps running, in the host's directory.
#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct Part {
    pub(super) program: PathBuf,
    pub(super) args: Vec<String>,
    pub(super) environment: BTreeMap<String, String>,
    /// Files that a crashed run leaves, and that would stop the next.
    pub(super) stale: Vec<PathBuf>,
    pub(super) stopped: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct PartState {
    pub running: bool,
    /// How often it has ended unasked, and how it last did.
    pub failures: u32,
    pub last_exit: Option<String>,
}

#[derive(Clone)]
pub(super) struct Host {
    pub(super) name: String,
    pub(super) dir: PathBuf,
}

/// A first process, and the file by which it says that it has started. Until then it may hold no lock, so nobody else
/// could find it to kill it.
struct Starting(Child, PathBuf);

impl Drop for Starting {
    fn drop(&mut self) {
        if !self.1.exists() {
            _ = self.0.kill().and_then(|()| self.0.wait());
        }
    }
}

pub(super) fn whole_file_lock() -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: libc::SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 }
}

impl Host {
    pub(super) fn lock_file(&self) -> PathBuf {
        self.dir.join("lock")
    }

    pub(super) fn boot_file(&self) -> PathBuf {
        self.dir.join("boot.json")
    }

    pub(super) fn parts_file(&self) -> PathBuf {
        self.dir.join("parts.json")
    }

    pub(super) fn states_file(&self) -> PathBuf {
        self.dir.join("states.json")
    }

    pub(super) fn log_file(&self, part: &str) -> PathBuf {
        self.dir.join(format!("logs/{part}.log"))
    }

    pub(super) fn open_log(&self, part: &str) -> io::Result<File> {
        File::options().create(true).append(true).open(self.log_file(part))
    }

    /// Of its first process. The kernel says who holds the lock, so a reused number cannot be mistaken for it.
    pub(super) fn pid(&self) -> Option<Pid> {
        let mut lock = whole_file_lock();
        fcntl(File::open(self.lock_file()).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
        (lock.l_type != libc::F_UNLCK as libc::c_short && lock.l_pid > 1).then(|| Pid::from_raw(lock.l_pid))
    }

    pub(super) fn live_pid(&self) -> Result<Pid, Error> {
        self.pid().ok_or_else(|| Error::HostDown(self.name.clone()))
    }

    /// It gets its first part only once it is wired, so one with none is half made.
    pub(super) fn is_up(&self) -> bool {
        self.pid().is_some() && self.parts().is_ok_and(|parts| !parts.is_empty())
    }

    /// Returns with its mounts made, and no part running.
    pub(super) async fn start(&self, binary: &Path, boot: &Boot) -> Result<(), Error> {
        let logs = self.dir.join("logs");
        fs::create_dir_all(&logs).map_err(Error::at(&logs))?;
        store::write(&self.boot_file(), boot)?;
        store::write(&self.parts_file(), &BTreeMap::<String, Part>::new())?;
        _ = fs::remove_file(self.states_file());
        let mut namespaces = CloneFlags::CLONE_NEWPID;
        namespaces.set(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWUTS, boot.name.is_some());
        let mut command = tools::command(&binary.to_string_lossy());
        command.args(["local", "host", "--dir"]).arg(&self.dir).current_dir("/");
        let spawn = || {
            command.stdout(self.open_log("host")?).stderr(self.open_log("host")?);
            unshare(namespaces)?;
            command.spawn()
        };
        // On a thread of its own, so that this one keeps its namespaces.
        let spawned = std::thread::scope(|scope| scope.spawn(spawn).join());
        let spawned = spawned.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let mut child = Starting(spawned.map_err(Error::Namespaces)?, self.states_file());
        wait::until(&format!("the host {}", self.name), async || match child.0.try_wait() {
            Ok(Some(status)) => Err(self.failure("host", &status.to_string())),
            _ => Ok(self.states_file().exists().then_some(()).ok_or_else(String::new)),
        })
        .await
    }

    /// Returns when none of its processes is left.
    pub(super) async fn kill(&self) -> Result<(), Error> {
        let Some(pid) = self.pid() else { return Ok(()) };
        _ = kill(pid, Signal::SIGKILL);
        wait::until(&format!("the processes of {} to end", self.name), async || {
            // The first process of a namespace becomes a zombie only after all the others have gone.
            let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
            let alive = stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with('Z'));
            Ok(if alive { Err(format!("process {pid} is still there")) } else { Ok(()) })
        })
        .await
    }

    pub(super) fn parts(&self) -> Result<BTreeMap<String, Part>, Error> {
        Ok(store::read(&self.parts_file())?.unwrap_or_default())
    }

    pub(super) fn state(&self, part: &str) -> PartState {
        let states = store::read::<BTreeMap<String, PartState>>(&self.states_file()).ok().flatten();
        states.filter(|_| self.pid().is_some()).and_then(|mut states| states.remove(part)).unwrap_or_default()
    }

    /// Returns once it has been started, or stopped. A part that differs from the running one replaces it.
    pub(super) async fn set_part(&self, name: &str, part: Part) -> Result<(), Error> {
        if let Some(old) = self.parts()?.remove(name).filter(|old| *old != part) {
            self.announce(name, Part { stopped: true, ..old }).await?;
        }
        self.announce(name, part).await
    }

    async fn announce(&self, name: &str, part: Part) -> Result<(), Error> {
        let mut parts = self.parts()?;
        if parts.insert(name.to_owned(), part.clone()).is_some_and(|before| before == part) {
            return Ok(());
        }
        let failures = self.state(name).failures;
        store::write(&self.parts_file(), &parts)?;
        _ = kill(self.live_pid()?, Signal::SIGHUP);
        wait::until(&format!("{}/{name} to change", self.name), async || {
            self.live_pid()?;
            let state = self.state(name);
            let done = state.running != part.stopped || state.failures > failures;
            Ok(done.then_some(()).ok_or_else(String::new))
        })
        .await
    }

    /// A program in all of its namespaces.
    pub(super) fn command(&self, program: &str) -> Result<Command, Error> {
        let mut command = tools::command("nsenter");
        command
            .arg(format!("--target={}", self.live_pid()?))
            .args(["--mount", "--net", "--uts", "--pid", "--", program]);
        // They would lead its `docker` to this machine's daemon.
        command.env_remove("DOCKER_HOST").env("DOCKER_CONTEXT", "default");
        Ok(command)
    }

    pub(super) fn listens_on(&self, socket: &str) -> bool {
        self.pid().is_some_and(|pid| UnixStream::connect(format!("/proc/{pid}/root{socket}")).is_ok())
    }

    pub(super) fn failure(&self, part: &str, how: &str) -> Error {
        let log = self.log_file(part);
        let text = fs::read(&log).unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        let lines = Vec::from_iter(text.lines());
        let last = lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n");
        Error::PartFailed { part: format!("{}/{part}", self.name), how: how.to_owned(), log, last }
    }
}

//! Starts, inspects and kills a host: a set of namespaces, and a directory whose files say what runs in them.
//!
//! Each host has a PID namespace, so killing its init process ends all its processes, and with them its mounts and
//! links.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use nix::fcntl::{FcntlArg, fcntl};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Process;
use serde::{Deserialize, Serialize};

use super::programs;
use super::wait::{self, WaitState};
use crate::{Error, store};

const LOG_LINES_SHOWN: usize = 5;
// The files in a host's directory.
pub(super) const LOCK_FILE: &str = "lock";
pub(super) const BOOT_FILE: &str = "boot.json";
const PARTS_FILE: &str = "parts.json";
pub(super) const STATES_FILE: &str = "states.json";
pub(super) const MACHINE_NETNS_FILE: &str = "machine-netns";

/// What a host's init process sets up before it starts any part. Stored as `boot.json`.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct BootConfig {
    /// The hostname. `None` keeps this machine's name and network.
    pub(super) name: Option<String>,
    /// Bind mounts, as source and target.
    pub(super) binds: Vec<(PathBuf, PathBuf)>,
    /// Whether the host gets an empty `/run`.
    pub(super) own_run: bool,
    /// Directories that must stay visible, even if one of the mounts above covers them.
    pub(super) kept: Vec<PathBuf>,
}

/// A program that a host keeps running, with the host's directory as its working directory. Stored in `parts.json`.
#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct Part {
    pub(super) program: PathBuf,
    pub(super) args: Vec<String>,
    pub(super) environment: BTreeMap<String, String>,
    /// Files to remove before each start: a crash leaves them behind, and they would prevent a restart.
    pub(super) stale: Vec<PathBuf>,
    pub(super) stopped: bool,
}

impl Part {
    pub(super) fn without_path(&self) -> Self {
        let mut part = self.clone();
        if let Some(path) = part.environment.remove("PATH") {
            // An agent passes it on to its executors, in a flag that holds JSON.
            let quoted = serde_json::json!(path).to_string();
            part.args.iter_mut().for_each(|arg| *arg = arg.replace(&quoted, ""));
        }
        part
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct PartState {
    pub running: bool,
    /// How many times the part has exited without being stopped.
    pub failures: u32,
    pub last_exit: Option<String>,
}

#[derive(Clone)]
pub(super) struct ClusterHost {
    pub(super) name: String,
    pub(super) dir: PathBuf,
}

/// Kills an init process that has not finished starting. It may not hold its lock yet, so no later command could find it.
struct StartingInit {
    process: Child,
    /// Appears when the process has started.
    states_file: PathBuf,
}

impl Drop for StartingInit {
    fn drop(&mut self) {
        if !self.states_file.exists() {
            _ = self.process.kill().and_then(|()| self.process.wait());
        }
    }
}

/// Runs `work`, which changes its thread's namespaces, without affecting the calling thread.
fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub(super) fn whole_file_lock() -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: libc::SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 }
}

impl ClusterHost {
    pub(super) fn log_file(&self, part: &str) -> PathBuf {
        self.dir.join(format!("logs/{part}.log"))
    }

    pub(super) fn open_log(&self, part: &str) -> io::Result<File> {
        File::options().create(true).append(true).open(self.log_file(part))
    }

    /// The PID of the host's init process. It is read from the lock that the process holds, so it cannot be a reused
    /// one.
    pub(super) fn pid(&self) -> Option<Pid> {
        let mut lock = whole_file_lock();
        fcntl(File::open(self.dir.join(LOCK_FILE)).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
        (lock.l_type != libc::F_UNLCK as libc::c_short && lock.l_pid > 1).then(|| Pid::from_raw(lock.l_pid))
    }

    pub(super) fn live_pid(&self) -> Result<Pid, Error> {
        self.pid().ok_or_else(|| Error::HostDown(self.name.clone()))
    }

    /// A host gets its first part only once its network is set up, so a host with no parts is half started.
    pub(super) fn is_up(&self) -> bool {
        self.pid().is_some() && self.parts().is_ok_and(|parts| !parts.is_empty())
    }

    /// Returns when the host's mounts are in place. No part runs yet.
    pub(super) async fn start(&self, binary: &Path, boot: &BootConfig) -> Result<(), Error> {
        let logs = self.dir.join("logs");
        fs::create_dir_all(&logs).map_err(Error::at(&logs))?;
        store::write(&self.dir.join(BOOT_FILE), boot)?;
        store::write(&self.dir.join(PARTS_FILE), &BTreeMap::<String, Part>::new())?;
        _ = fs::remove_file(self.dir.join(STATES_FILE));
        let mut namespaces = CloneFlags::CLONE_NEWPID;
        namespaces.set(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWUTS, boot.name.is_some());
        let mut command = programs::command(binary);
        command.args(["local", "host", "--dir"]).arg(&self.dir).current_dir("/");
        let spawn = || {
            command.stdout(self.open_log("host")?).stderr(self.open_log("host")?);
            unshare(namespaces)?;
            command.spawn()
        };
        let process = on_new_thread(spawn).map_err(Error::Namespaces)?;
        let mut init = StartingInit { process, states_file: self.dir.join(STATES_FILE) };
        wait::until(&format!("the host {}", self.name), async || match init.process.try_wait() {
            Ok(Some(status)) => Err(self.part_error("host", &status.to_string())),
            _ => Ok(init.states_file.exists().into()),
        })
        .await
    }

    /// Returns when none of the host's processes is left.
    pub(super) async fn kill(&self) -> Result<(), Error> {
        let Some(pid) = self.pid() else { return Ok(()) };
        _ = kill(pid, Signal::SIGKILL);
        wait::until(&format!("the processes of {} to end", self.name), async || {
            // The init process of a PID namespace becomes a zombie only after all the others have gone.
            Ok(match Process::new(pid.as_raw()).and_then(|process| process.stat()) {
                Ok(stat) if stat.state != 'Z' => WaitState::Unmet(format!("process {pid} is still there")),
                _ => WaitState::Met,
            })
        })
        .await
    }

    pub(super) fn parts(&self) -> Result<BTreeMap<String, Part>, Error> {
        Ok(store::read(&self.dir.join(PARTS_FILE))?.unwrap_or_default())
    }

    pub(super) fn state(&self, part: &str) -> PartState {
        let states = store::read::<BTreeMap<String, PartState>>(&self.dir.join(STATES_FILE)).ok().flatten();
        states.filter(|_| self.pid().is_some()).and_then(|mut states| states.remove(part)).unwrap_or_default()
    }

    /// Returns once the part has been started, or stopped. If it differs from the running one, that is stopped first.
    pub(super) async fn set_part(&self, name: &str, part: Part) -> Result<(), Error> {
        if let Some(old) = self.parts()?.remove(name).filter(|old| *old != part) {
            self.publish_part(name, Part { stopped: true, ..old }).await?;
        }
        self.publish_part(name, part).await
    }

    /// Writes the part to `parts.json`, signals the init process, and waits until it has acted.
    async fn publish_part(&self, name: &str, part: Part) -> Result<(), Error> {
        let mut parts = self.parts()?;
        if parts.insert(name.to_owned(), part.clone()).is_some_and(|before| before == part) {
            return Ok(());
        }
        let failures = self.state(name).failures;
        store::write(&self.dir.join(PARTS_FILE), &parts)?;
        _ = kill(self.live_pid()?, Signal::SIGHUP);
        wait::until(&format!("{}/{name} to change", self.name), async || {
            self.live_pid()?;
            let state = self.state(name);
            Ok((state.running != part.stopped || state.failures > failures).into())
        })
        .await
    }

    /// A command that runs `program` in all of the host's namespaces.
    pub(super) fn command(&self, program: &str) -> Result<Command, Error> {
        let mut command = programs::command("nsenter");
        command.arg(format!("--target={}", self.live_pid()?));
        command.args(["--mount", "--net", "--uts", "--pid", "--", program]);
        // Otherwise `docker` on the host could connect to this machine's daemon.
        command.env_remove("DOCKER_HOST").env("DOCKER_CONTEXT", "default");
        Ok(command)
    }

    /// Bind-mounts this machine's network namespace on a file in the host's mount namespace, unless that is done.
    pub(super) fn mount_machine_netns(&self) -> Result<(), Error> {
        let (pid, target) = (self.live_pid()?, self.dir.join(MACHINE_NETNS_FILE));
        let bind_mount = || {
            let thread_namespaces = File::open("/proc/thread-self/ns")?;
            let mounts = File::open(format!("/proc/{pid}/ns/mnt"))?;
            let wanted = fs::metadata("/proc/thread-self/ns/net")?;
            unshare(CloneFlags::CLONE_FS)?;
            setns(mounts, CloneFlags::CLONE_NEWNS)?;
            match fs::metadata(&target) {
                Ok(found) if (found.dev(), found.ino()) == (wanted.dev(), wanted.ino()) => return Ok(()),
                Ok(_) => {}
                Err(_) => drop(File::create(&target)?),
            }
            // The host's /proc does not list this thread, so reach the namespace through the open directory.
            nix::unistd::fchdir(thread_namespaces)?;
            io::Result::Ok(mount(Some("net"), &target, None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
        };
        on_new_thread(bind_mount).map_err(Error::at(&target))
    }

    pub(super) fn listens_on(&self, socket: &str) -> bool {
        self.pid().is_some_and(|pid| UnixStream::connect(format!("/proc/{pid}/root{socket}")).is_ok())
    }

    pub(super) fn part_error(&self, part: &str, exit: &str) -> Error {
        let log = self.log_file(part);
        let text = fs::read(&log).unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        let lines = Vec::from_iter(text.lines());
        let log_tail = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
        Error::PartFailed { part: format!("{}/{part}", self.name), exit: exit.to_owned(), log, log_tail }
    }
}

//! An executor's processes: starting them in a session of their own, watching them, and destroying them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Gid, Pid, Uid};
use procfs::process::Stat;
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;
use tokio::process::{Child, Command};
use tokio_util::sync::CancellationToken;

/// The wait status that Mesos reports when it cannot know the real one.
pub(super) const UNKNOWN_STATUS: i32 = -1;

/// Identifies a process even if its PID is later reused.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct ProcessIdentity {
    pub pid: u32,
    started: u64,
    boot: String,
}

#[derive(Clone)]
pub(super) struct OsUser {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

#[derive(Clone, Default)]
pub(super) struct KillSignals {
    pub terminate: CancellationToken,
    pub destroy: CancellationToken,
}

pub(super) struct SpawnOptions {
    pub environment: BTreeMap<String, String>,
    pub sandbox: PathBuf,
    /// `None` keeps the agent's user.
    pub user: Option<OsUser>,
    /// The `cgroup.procs` of the cgroup to start in.
    pub cgroup: Option<Arc<File>>,
    pub dies_with_agent: bool,
}

pub(super) struct Process {
    pub identity: ProcessIdentity,
    exit: ExitSource,
    /// A shell that kills the executor's process group when its input closes, which happens if the agent is killed. A
    /// parent-death signal would reach only the main process, and would follow a thread of the agent, not the whole.
    watchdog: Option<Child>,
}

enum ExitSource {
    Child(Child),
    /// Started by an earlier agent process, so only its exit can be seen, and not its wait status.
    Adopted(AsyncFd<OwnedFd>),
}

pub(super) fn log_file(sandbox: &Path, name: &str) -> io::Result<File> {
    File::options().create(true).append(true).open(sandbox.join(name))
}

impl Process {
    pub(super) fn start(path: &str, arguments: &[String], options: &SpawnOptions) -> io::Result<Self> {
        let watchdog = options.dies_with_agent.then(watchdog).transpose()?;
        let watchdog_input = watchdog.as_ref().and_then(|shell| shell.stdin.as_ref()).map(AsRawFd::as_raw_fd);
        // Like execvp after chdir: a relative path is in the sandbox, and a bare name on the PATH.
        let mut command = Command::new(if path.contains('/') { options.sandbox.join(path) } else { path.into() });
        if let Some((name, arguments)) = arguments.split_first() {
            command.arg0(name).args(arguments);
        }
        command.env_clear().envs(&options.environment).current_dir(&options.sandbox).stdin(Stdio::null());
        command.stdout(log_file(&options.sandbox, "stdout")?).stderr(log_file(&options.sandbox, "stderr")?);
        let (user, cgroup) = (options.user.clone(), options.cgroup.clone());
        let prepare = move || {
            nix::unistd::setsid()?;
            if let Some(procs) = &cgroup {
                nix::unistd::write(procs, b"0")?;
            }
            if let Some(input) = watchdog_input {
                let mut line = io::Cursor::new([0; 16]);
                writeln!(line, "{}", std::process::id())?;
                #[allow(unsafe_code)]
                // SAFETY: the watchdog, which owns the descriptor, outlives the call to `spawn`.
                let input = unsafe { BorrowedFd::borrow_raw(input) };
                nix::unistd::write(input, &line.get_ref()[..line.position() as usize])?;
            }
            if let Some(user) = &user {
                nix::unistd::setgroups(&user.groups)?;
                nix::unistd::setgid(user.gid)?;
                nix::unistd::setuid(user.uid)?;
            }
            Ok(())
        };
        #[allow(unsafe_code)]
        // SAFETY: `prepare` makes only system calls: it neither allocates nor takes a lock.
        let child = unsafe { command.pre_exec(prepare) }.spawn()?;
        let pid = child.id().unwrap_or_default();
        let started = read_stat(pid).map_or(0, |stat| stat.starttime);
        let identity = ProcessIdentity { pid, started, boot: boot_id() };
        Ok(Self { identity, exit: ExitSource::Child(child), watchdog })
    }

    /// `None` if the process no longer runs.
    fn reattach(identity: &ProcessIdentity) -> Option<Self> {
        #[allow(unsafe_code)]
        // SAFETY: pidfd_open takes no pointer, and a result that is not negative is a descriptor of our own, which
        // `OwnedFd` keeps open for as long as it is registered.
        let pidfd = unsafe {
            let fd = libc::syscall(libc::SYS_pidfd_open, identity.pid, 0);
            AsyncFd::register((fd >= 0).then(|| OwnedFd::from_raw_fd(fd as i32))?).ok()?
        };
        if identity.boot != boot_id() || read_stat(identity.pid)?.starttime != identity.started {
            return None;
        }
        Some(Self { identity: identity.clone(), exit: ExitSource::Adopted(pidfd), watchdog: None })
    }

    /// Waits for the main process to end, and returns its wait status.
    async fn exited(&mut self) -> i32 {
        match &mut self.exit {
            ExitSource::Child(child) => child.wait().await.map_or(UNKNOWN_STATUS, ExitStatusExt::into_raw),
            ExitSource::Adopted(pidfd) => {
                _ = pidfd.readable().await;
                UNKNOWN_STATUS
            }
        }
    }

    /// Passes `signals` on. When the main process has ended, kills what is left, and returns its wait status.
    pub(super) async fn watch(mut self, signals: KillSignals) -> i32 {
        let (leader, mut terminated) = (self.identity.pid, false);
        loop {
            tokio::select! {
                _ = self.exited() => break,
                () = signals.destroy.cancelled() => break,
                () = signals.terminate.cancelled(), if !terminated => {
                    signal(&session_members(&mut BTreeSet::from([leader])), Signal::SIGTERM);
                    terminated = true;
                }
            }
        }
        kill_session(leader).await;
        if let Some(mut watchdog) = self.watchdog.take() {
            _ = watchdog.kill().await;
        }
        self.exited().await
    }
}

/// Watches an executor that an earlier agent process started, or kills what it left behind if it has ended since.
pub(super) async fn adopt(identity: Option<ProcessIdentity>, signals: KillSignals) -> i32 {
    let Some(identity) = identity else { return UNKNOWN_STATUS };
    if let Some(process) = Process::reattach(&identity) {
        return process.watch(signals).await;
    }
    // The kernel does not reuse a PID while a session has it as its ID. So if the PID is in use, that session is not
    // ours.
    if identity.boot == boot_id() && read_stat(identity.pid).is_none() {
        kill_session(identity.pid).await;
    }
    UNKNOWN_STATUS
}

fn watchdog() -> io::Result<Child> {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", r#"read -r group || exit; read -r _; kill -s KILL -- "-$group""#, "mesolet-tether"]);
    shell.env_clear().current_dir("/").process_group(0);
    shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

async fn kill_session(leader: u32) {
    let mut sessions = BTreeSet::from([leader]);
    // Stop the processes first, so that no child escapes by being reparented between the listing and the kill.
    let mut stopped = BTreeSet::new();
    loop {
        let running = &session_members(&mut sessions) - &stopped;
        if running.is_empty() {
            break;
        }
        signal(&running, Signal::SIGSTOP);
        stopped.extend(running);
    }
    signal(&stopped, Signal::SIGKILL);
    // Bounded, since a process in uninterruptible sleep may never go.
    for pause in (0..12).map(|step| Duration::from_millis(1 << step)) {
        stopped.retain(|pid| read_stat(*pid).is_some_and(|stat| is_alive(&stat)));
        if stopped.is_empty() {
            break;
        }
        tokio::time::sleep(pause).await;
    }
}

fn signal(pids: &BTreeSet<u32>, signal: Signal) {
    for pid in pids {
        _ = kill(Pid::from_raw(*pid as i32), signal);
    }
}

/// The live members of `sessions` and their descendants, whose sessions are added in turn.
fn session_members(sessions: &mut BTreeSet<u32>) -> BTreeSet<u32> {
    let processes = procfs::process::all_processes().into_iter().flatten();
    let all: Vec<Stat> = processes.filter_map(|process| process.ok()?.stat().ok()).filter(is_alive).collect();
    let mut members = BTreeSet::new();
    loop {
        let before = members.len();
        for stat in &all {
            let [pid, parent, session] = [stat.pid, stat.ppid, stat.session].map(i32::cast_unsigned);
            if sessions.contains(&session) || members.contains(&parent) {
                members.insert(pid);
                // Add only a session that a member created. A reparented process may be in an unrelated session.
                if session == pid {
                    sessions.insert(pid);
                }
            }
        }
        if members.len() == before {
            return members;
        }
    }
}

fn read_stat(pid: u32) -> Option<Stat> {
    procfs::process::Process::new(pid.cast_signed()).and_then(|process| process.stat()).ok()
}

/// A process whose main thread has ended shows as a zombie while its other threads run.
fn is_alive(stat: &Stat) -> bool {
    !matches!(stat.state, 'Z' | 'X') || stat.num_threads != 1
}

pub(super) fn boot_id() -> String {
    procfs::sys::kernel::random::boot_id().unwrap_or_default()
}

impl OsUser {
    /// Reads `/etc/passwd` and `/etc/group` directly, since a static binary has no name service. `None` for the agent's
    /// own user.
    pub(super) fn find(name: &str) -> io::Result<Option<Self>> {
        let read_table = |path| -> Vec<Vec<String>> {
            let text = fs::read_to_string(path).unwrap_or_default();
            text.lines().map(|line| line.split(':').map(str::to_owned).collect()).collect()
        };
        let user = read_table("/etc/passwd").into_iter().find_map(|record| match record.as_slice() {
            [user, _, uid, gid, ..] if user == name => Some((uid.parse().ok()?, gid.parse().ok()?)),
            _ => None,
        });
        let (uid, gid) = user.ok_or_else(|| io::Error::other(format!("No such user '{name}'")))?;
        if Uid::from_raw(uid) == Uid::effective() {
            return Ok(None);
        }
        if !Uid::effective().is_root() {
            let text = format!("Cannot run as user '{name}': the agent is not root. Start it as root or as '{name}'");
            return Err(io::Error::other(text));
        }
        let others = read_table("/etc/group").into_iter().filter_map(|record| match record.as_slice() {
            [_, _, gid, members] if members.split(',').any(|member| member == name) => gid.parse().ok(),
            _ => None,
        });
        let groups = others.chain([gid]).map(Gid::from_raw).collect();
        Ok(Some(Self { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), groups }))
    }
}

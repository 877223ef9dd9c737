//! An executor's processes: starting them in a session of their own, watching them, and destroying them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Gid, Pid, Uid};
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;
use tokio::process::{Child, Command};

/// The wait status that Mesos reports when it cannot know the real one.
pub(super) const UNKNOWN_STATUS: i32 = -1;

/// A process, told apart from a later one with the same number.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct Identity {
    pub pid: u32,
    started: u64,
    boot: String,
}

#[derive(Clone)]
pub(super) struct Account {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

pub(super) struct Program<'a> {
    pub path: &'a str,
    pub arguments: &'a [String],
    pub environment: &'a BTreeMap<String, String>,
    pub sandbox: &'a Path,
    /// `None` keeps the agent's own.
    pub account: Option<Account>,
    pub dies_with_agent: bool,
}

pub(super) struct Process {
    pub identity: Identity,
    exit: Exit,
    /// A shell that kills the executor's process group when its input closes, as it does if the agent is killed.
    /// A parent-death signal would reach only the first process, and would follow a thread, not the agent.
    tether: Option<Child>,
}

enum Exit {
    Child(Child),
    /// Started by an earlier agent, so its status went to another parent.
    Adopted(AsyncFd<OwnedFd>),
}

pub(super) fn log_file(sandbox: &Path, name: &str) -> io::Result<File> {
    File::options().create(true).append(true).open(sandbox.join(name))
}

impl Process {
    pub(super) fn start(program: Program<'_>) -> io::Result<Self> {
        let tether = program.dies_with_agent.then(tether).transpose()?;
        let tether_input = tether.as_ref().and_then(|shell| shell.stdin.as_ref()).map(AsRawFd::as_raw_fd);
        // Like execvp after chdir: a relative path is in the sandbox, and a bare name on the PATH.
        let mut command = match program.path.contains('/') {
            true => Command::new(program.sandbox.join(program.path)),
            false => Command::new(program.path),
        };
        if let Some((name, arguments)) = program.arguments.split_first() {
            command.arg0(name).args(arguments);
        }
        command.env_clear().envs(program.environment).current_dir(program.sandbox).stdin(Stdio::null());
        command.stdout(log_file(program.sandbox, "stdout")?).stderr(log_file(program.sandbox, "stderr")?);
        let account = program.account;
        let prepare = move || {
            nix::unistd::setsid()?;
            if let Some(input) = tether_input {
                let mut line = io::Cursor::new([0; 16]);
                writeln!(line, "{}", std::process::id())?;
                #[allow(unsafe_code)]
                // SAFETY: the tether, which owns the descriptor, outlives the call to `spawn`.
                let input = unsafe { BorrowedFd::borrow_raw(input) };
                nix::unistd::write(input, &line.get_ref()[..line.position() as usize])?;
            }
            if let Some(account) = &account {
                nix::unistd::setgroups(&account.groups)?;
                nix::unistd::setgid(account.gid)?;
                nix::unistd::setuid(account.uid)?;
            }
            Ok(())
        };
        #[allow(unsafe_code)]
        // SAFETY: `prepare` makes only system calls: it neither allocates nor takes a lock.
        let child = unsafe { command.pre_exec(prepare) }.spawn()?;
        let pid = child.id().unwrap_or_default();
        let started = Stat::read(pid).map_or(0, |stat| stat.started);
        Ok(Self { identity: Identity { pid, started, boot: boot_id() }, exit: Exit::Child(child), tether })
    }

    /// Takes back a process that an earlier agent started, if it still runs.
    pub(super) fn adopt(identity: &Identity) -> Option<Self> {
        #[allow(unsafe_code)]
        // SAFETY: pidfd_open takes no pointer, and a result that is not negative is a descriptor of our own, which
        // `OwnedFd` keeps open for as long as it is registered.
        let pidfd = unsafe {
            let fd = libc::syscall(libc::SYS_pidfd_open, identity.pid, 0);
            AsyncFd::register((fd >= 0).then(|| OwnedFd::from_raw_fd(fd as i32))?).ok()?
        };
        if identity.boot != boot_id() || Stat::read(identity.pid)?.started != identity.started {
            return None;
        }
        Some(Self { identity: identity.clone(), exit: Exit::Adopted(pidfd), tether: None })
    }

    /// Waits for the first process to end, and returns its wait status.
    pub(super) async fn exited(&mut self) -> i32 {
        match &mut self.exit {
            Exit::Child(child) => child.wait().await.map_or(UNKNOWN_STATUS, ExitStatusExt::into_raw),
            Exit::Adopted(pidfd) => {
                _ = pidfd.readable().await;
                UNKNOWN_STATUS
            }
        }
    }

    pub(super) fn terminate(&self) {
        signal(&family(&mut BTreeSet::from([self.identity.pid])), Signal::SIGTERM);
    }

    /// Kills what is left of the executor, and returns the first process's wait status.
    pub(super) async fn destroy(mut self) -> i32 {
        kill_session(self.identity.pid).await;
        if let Some(mut tether) = self.tether.take() {
            _ = tether.kill().await;
        }
        self.exited().await
    }
}

impl Identity {
    /// Kills what an executor left behind when it ended while no agent was watching.
    pub(super) async fn kill_survivors(&self) {
        // The kernel does not reuse a number while a session bears it, so if it is in use, the session is not ours.
        if self.boot == boot_id() && Stat::read(self.pid).is_none() {
            kill_session(self.pid).await;
        }
    }
}

fn tether() -> io::Result<Child> {
    Command::new("/bin/sh")
        .args(["-c", r#"read -r group || exit; read -r _; kill -s KILL -- "-$group""#, "mesolet-tether"])
        .env_clear()
        .current_dir("/")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()
}

async fn kill_session(leader: u32) {
    let mut sessions = BTreeSet::from([leader]);
    // Stopped first, so that no child gets away by losing its parent between the listing and the kill.
    let mut stopped = BTreeSet::new();
    loop {
        let fresh = &family(&mut sessions) - &stopped;
        if fresh.is_empty() {
            break;
        }
        signal(&fresh, Signal::SIGSTOP);
        stopped.extend(fresh);
    }
    signal(&stopped, Signal::SIGKILL);
    // Bounded, since a process in uninterruptible sleep may never go.
    for pause in (0..12).map(|step| Duration::from_millis(1 << step)) {
        stopped.retain(|pid| Stat::read(*pid).is_some_and(|stat| !stat.dead));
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
fn family(sessions: &mut BTreeSet<u32>) -> BTreeSet<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let all: Vec<(u32, Stat)> = pids.filter_map(|pid| Some((pid, Stat::read(pid).filter(|s| !s.dead)?))).collect();
    let mut members = BTreeSet::new();
    loop {
        let before = members.len();
        for (pid, stat) in &all {
            if sessions.contains(&stat.session) || members.contains(&stat.parent) {
                members.insert(*pid);
                // Only a session that a member founded: one that was adopted may belong to anybody's.
                if stat.session == *pid {
                    sessions.insert(*pid);
                }
            }
        }
        if members.len() == before {
            return members;
        }
    }
}

struct Stat {
    dead: bool,
    parent: u32,
    session: u32,
    started: u64,
}

impl Stat {
    fn read(pid: u32) -> Option<Self> {
        let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let fields: Vec<&str> = text.rsplit_once(") ")?.1.splitn(21, ' ').collect();
        Some(Self {
            // A process whose first thread has ended shows as a zombie while its other threads run.
            dead: matches!(*fields.first()?, "Z" | "X") && *fields.get(17)? == "1",
            parent: fields.get(1)?.parse().ok()?,
            session: fields.get(3)?.parse().ok()?,
            started: fields.get(19)?.parse().ok()?,
        })
    }
}

pub(super) fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

impl Account {
    /// Looks `name` up in the files: a static binary has no name service. `None` if it is the agent's own.
    pub(super) fn find(name: &str) -> Result<Option<Self>, String> {
        let records = |path| -> Vec<Vec<String>> {
            let text = fs::read_to_string(path).unwrap_or_default();
            text.lines().map(|line| line.split(':').map(str::to_owned).collect()).collect()
        };
        let user = records("/etc/passwd").into_iter().find_map(|record| match record.as_slice() {
            [user, _, uid, gid, ..] if user == name => Some((uid.parse().ok()?, gid.parse().ok()?)),
            _ => None,
        });
        let (uid, gid) = user.ok_or_else(|| format!("No such user '{name}'"))?;
        if Uid::from_raw(uid) == Uid::effective() {
            return Ok(None);
        }
        if !Uid::effective().is_root() {
            return Err(format!("Cannot run as user '{name}': the agent is not root. Start it as root or as '{name}'"));
        }
        let others = records("/etc/group").into_iter().filter_map(|record| match record.as_slice() {
            [_, _, gid, members] if members.split(',').any(|member| member == name) => gid.parse().ok(),
            _ => None,
        });
        let groups = others.chain([gid]).map(Gid::from_raw).collect();
        Ok(Some(Self { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), groups }))
    }
}

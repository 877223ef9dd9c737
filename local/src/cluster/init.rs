//! A host's first process: it makes the host's mounts, keeps its parts running, and reaps every orphan.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use mesolet_daemon::Backoff;
use nix::fcntl::{FcntlArg, fcntl};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use super::host::{Boot, Host, Part, PartState, whole_file_lock};
use crate::{Error, store};

const NONE: Option<&str> = None;
const LOOK_EVERY: Duration = Duration::from_secs(5);
/// A part that ran for this long is restarted at once.
const STEADY: Duration = Duration::from_secs(30);
const LONGEST_LOG: u64 = 20 << 20;

struct Supervised {
    /// The process, with what it was started from and when.
    run: Option<(Pid, Part, Instant)>,
    state: PartState,
    backoff: Backoff,
    not_before: Instant,
}

/// Only `up` can start this, as the first process of a PID namespace. It returns if its directory is removed, which
/// ends every other process there. No second thread may exist yet.
pub async fn run_host(dir: &Path) -> Result<(), Error> {
    if std::process::id() != 1 {
        return Err(Error::Setting { flag: "dir", cause: "only `mesolet local up` can start a host".to_owned() });
    }
    let host = Host { name: String::new(), dir: dir.to_owned() };
    let lock = File::create(host.lock_file()).map_err(Error::at(dir))?;
    fcntl(&lock, FcntlArg::F_SETLK(&whole_file_lock())).map_err(|_| Error::Locked(dir.to_owned()))?;
    isolate(&store::read(&host.boot_file())?.unwrap_or_default()).map_err(Error::Namespaces)?;
    let mut exits = signal(SignalKind::child()).map_err(Error::Namespaces)?;
    let mut changes = signal(SignalKind::hangup()).map_err(Error::Namespaces)?;

    let (mut wanted, mut all, mut published) = (BTreeMap::new(), BTreeMap::<String, Supervised>::new(), None);
    while host.lock_file().exists() {
        // A full disk or a damaged file is no reason to end the pods.
        wanted = host.parts().inspect_err(|error| tracing::warn!("{error}")).unwrap_or(wanted);
        while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG))
            && let Some(pid) = status.pid()
        {
            if let Some((name, part)) = all.iter_mut().find(|(_, it)| it.run.as_ref().is_some_and(|run| run.0 == pid)) {
                part.ended(status, wanted.get(name));
            }
        }
        for (name, part) in &wanted {
            all.entry(name.clone()).or_insert_with(Supervised::new).follow(&host, name, part);
            trim(&host.log_file(name));
        }
        let states = Some(BTreeMap::from_iter(all.iter().map(|(name, it)| (name.clone(), it.state.clone()))));
        if states != published && store::write(&host.states_file(), &states).is_ok() {
            published = states;
        }
        let now = Instant::now();
        let next = all.values().map(|it| it.not_before).filter(|&time| time > now).fold(now + LOOK_EVERY, Instant::min);
        tokio::select! {
            _ = exits.recv() => {}
            _ = changes.recv() => {}
            () = sleep_until(next) => {}
        }
    }
    Ok(())
}

impl Supervised {
    fn new() -> Self {
        let backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
        Self { run: None, state: PartState::default(), backoff, not_before: Instant::now() }
    }

    fn follow(&mut self, host: &Host, name: &str, wanted: &Part) {
        match &self.run {
            Some((pid, started, _)) if started != wanted => _ = kill(*pid, Signal::SIGKILL),
            None if wanted.stopped => *self = Self { state: self.state.clone(), ..Self::new() },
            None if self.not_before <= Instant::now() => match start(host, name, wanted) {
                Ok(pid) => self.run = Some((pid, wanted.clone(), Instant::now())),
                Err(cause) => self.failed(format!("cannot start {}: {cause}", wanted.program.display())),
            },
            _ => {}
        }
        self.state.running = self.run.is_some();
    }

    fn ended(&mut self, status: WaitStatus, wanted: Option<&Part>) {
        let Some((_, _, since)) = self.run.take().filter(|(_, started, _)| Some(started) == wanted) else { return };
        if since.elapsed() > STEADY {
            self.backoff.reset();
        }
        self.failed(match status {
            WaitStatus::Exited(_, code) => format!("exit code {code}"),
            WaitStatus::Signaled(_, signal, _) => signal.to_string(),
            other => format!("{other:?}"),
        });
    }

    fn failed(&mut self, how: String) {
        self.state = PartState { running: false, failures: self.state.failures + 1, last_exit: Some(how) };
        self.not_before = Instant::now() + self.backoff.next_delay();
    }
}

fn start(host: &Host, name: &str, part: &Part) -> io::Result<Pid> {
    for file in &part.stale {
        _ = fs::remove_file(file);
    }
    let mut command = Command::new(&part.program);
    command.args(&part.args).env_clear().envs(&part.environment).current_dir(&host.dir).process_group(0);
    let child = command.stdin(Stdio::null()).stdout(host.open_log(name)?).stderr(host.open_log(name)?).spawn()?;
    Ok(Pid::from_raw(child.id().cast_signed()))
}

/// Its writer appends, so it goes on at the new end.
fn trim(log: &Path) {
    if log.metadata().is_ok_and(|file| file.len() > LONGEST_LOG) {
        _ = fs::copy(log, log.with_added_extension("1"));
        _ = File::create(log);
    }
}

fn isolate(boot: &Boot) -> io::Result<()> {
    nix::unistd::setsid()?;
    if let Some(name) = &boot.name {
        nix::unistd::sethostname(name)?;
    }
    unshare(CloneFlags::CLONE_NEWNS)?;
    // What this machine unmounts must not stay pinned here.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
    mount(Some("proc"), "/proc", Some("proc"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC, NONE)?;

    // All are opened and resolved first, since one mount may hide the next one's source, or the way to its target.
    let mut binds = Vec::new();
    for (source, target) in boot.binds.iter().map(|(from, to)| (from, to)).chain(boot.kept.iter().map(|it| (it, it))) {
        let named = |cause: io::Error| io::Error::new(cause.kind(), format!("{}: {cause}", source.display()));
        let place = target.canonicalize().unwrap_or_else(|_| target.clone());
        binds.push((File::open(source).map_err(named)?, place, source == target));
    }
    if boot.own_run {
        mount(Some("tmpfs"), "/run", Some("tmpfs"), MsFlags::empty(), Some("mode=755"))?;
    }
    for (source, target, kept) in binds {
        if kept && target.exists() {
            continue;
        }
        let bind = || {
            if source.metadata()?.is_dir() {
                fs::create_dir_all(&target)?;
            } else if !target.exists() {
                fs::create_dir_all(target.parent().unwrap_or(&target))?;
                File::create(&target)?;
            }
            let source = format!("/proc/self/fd/{}", source.as_raw_fd());
            io::Result::Ok(mount(Some(source.as_str()), &target, NONE, MsFlags::MS_BIND, NONE)?)
        };
        bind().map_err(|cause| io::Error::new(cause.kind(), format!("mounting {}: {cause}", target.display())))?;
    }
    // As under systemd, for pods that ask for mount propagation. Nothing flows back to this machine from a slave.
    Ok(mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SHARED, NONE)?)
}

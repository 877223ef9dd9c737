//! PID 1 of a host: it sets up the host's mounts, keeps its parts running, and reaps orphans.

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

use super::host::{BOOT_FILE, BootConfig, ClusterHost, LOCK_FILE, Part, PartState, STATES_FILE, whole_file_lock};
use crate::{Error, store};

const NONE: Option<&str> = None;
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A part that has run for this long is restarted with the shortest delay.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(30);
const MAX_LOG_BYTES: u64 = 20 << 20;

struct PartProcess {
    pid: Pid,
    part: Part,
    started: Instant,
}

struct SupervisedPart {
    process: Option<PartProcess>,
    state: PartState,
    backoff: Backoff,
    not_before: Instant,
}

/// Runs as PID 1 of a new PID namespace, with no second thread yet. Returns if the host's directory is removed; the
/// kernel then kills every other process in the namespace.
pub async fn run_host(dir: &Path) -> Result<(), Error> {
    if std::process::id() != 1 {
        return Err(Error::flag("dir", "only `mesolet local up` can start a host"));
    }
    let host = ClusterHost { name: String::new(), dir: dir.to_owned() };
    let lock = File::create(dir.join(LOCK_FILE)).map_err(Error::at(dir))?;
    fcntl(&lock, FcntlArg::F_SETLK(&whole_file_lock())).map_err(|_| Error::Locked(dir.to_owned()))?;
    set_up_namespaces(&store::read(&dir.join(BOOT_FILE))?.unwrap_or_default()).map_err(Error::Namespaces)?;
    let mut exits = signal(SignalKind::child()).map_err(Error::Namespaces)?;
    let mut changes = signal(SignalKind::hangup()).map_err(Error::Namespaces)?;

    let (mut desired, mut published) = (BTreeMap::new(), None);
    let mut supervised = BTreeMap::<String, SupervisedPart>::new();
    while dir.join(LOCK_FILE).exists() {
        // A full disk or a damaged file is no reason to end the pods.
        desired = host.parts().inspect_err(|error| tracing::warn!("{error}")).unwrap_or(desired);
        while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG))
            && let Some(pid) = status.pid()
        {
            let exited = supervised.iter_mut().find(|(_, it)| it.process.as_ref().is_some_and(|it| it.pid == pid));
            if let Some((name, part)) = exited {
                part.handle_exit(status, desired.get(name));
            }
        }
        for (name, part) in &desired {
            supervised.entry(name.clone()).or_insert_with(SupervisedPart::new).reconcile(&host, name, part);
            rotate_log(&host.log_file(name));
        }
        let states = Some(BTreeMap::from_iter(supervised.iter().map(|(name, it)| (name.clone(), it.state.clone()))));
        if states != published && store::write(&dir.join(STATES_FILE), &states).is_ok() {
            published = states;
        }
        let now = Instant::now();
        let restarts = supervised.values().map(|part| part.not_before).filter(|&time| time > now);
        let next = restarts.fold(now + POLL_INTERVAL, Instant::min);
        tokio::select! {
            _ = exits.recv() => {}
            _ = changes.recv() => {}
            () = sleep_until(next) => {}
        }
    }
    Ok(())
}

impl SupervisedPart {
    fn new() -> Self {
        let backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
        Self { process: None, state: PartState::default(), backoff, not_before: Instant::now() }
    }

    fn reconcile(&mut self, host: &ClusterHost, name: &str, desired: &Part) {
        match &self.process {
            Some(process) if process.part != *desired => _ = kill(process.pid, Signal::SIGKILL),
            None if desired.stopped => *self = Self { state: self.state.clone(), ..Self::new() },
            None if self.not_before <= Instant::now() => match start(host, name, desired) {
                Ok(pid) => self.process = Some(PartProcess { pid, part: desired.clone(), started: Instant::now() }),
                Err(cause) => self.record_failure(format!("cannot start {}: {cause}", desired.program.display())),
            },
            _ => {}
        }
        self.state.running = self.process.is_some();
    }

    fn handle_exit(&mut self, status: WaitStatus, desired: Option<&Part>) {
        // A process that was killed because its part changed has not failed.
        let Some(process) = self.process.take().filter(|process| Some(&process.part) == desired) else { return };
        if process.started.elapsed() > BACKOFF_RESET_AFTER {
            self.backoff.reset();
        }
        self.record_failure(match status {
            WaitStatus::Exited(_, code) => format!("exit code {code}"),
            WaitStatus::Signaled(_, signal, _) => signal.to_string(),
            other => format!("{other:?}"),
        });
    }

    fn record_failure(&mut self, exit: String) {
        self.state = PartState { running: false, failures: self.state.failures + 1, last_exit: Some(exit) };
        self.not_before = Instant::now() + self.backoff.next_delay();
    }
}

fn start(host: &ClusterHost, name: &str, part: &Part) -> io::Result<Pid> {
    for file in &part.stale {
        _ = fs::remove_file(file);
    }
    let mut command = Command::new(&part.program);
    command.args(&part.args).env_clear().envs(&part.environment).current_dir(&host.dir).process_group(0);
    let child = command.stdin(Stdio::null()).stdout(host.open_log(name)?).stderr(host.open_log(name)?).spawn()?;
    Ok(Pid::from_raw(child.id().cast_signed()))
}

/// Copies and truncates. The part's descriptor is in append mode, so it goes on writing at the new end.
fn rotate_log(log: &Path) {
    if log.metadata().is_ok_and(|file| file.len() > MAX_LOG_BYTES) {
        _ = fs::copy(log, log.with_added_extension("1"));
        _ = File::create(log);
    }
}

fn set_up_namespaces(boot: &BootConfig) -> io::Result<()> {
    nix::unistd::setsid()?;
    if let Some(name) = &boot.name {
        nix::unistd::sethostname(name)?;
    }
    unshare(CloneFlags::CLONE_NEWNS)?;
    // As a slave, the host does not pin file systems that this machine unmounts.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
    mount(Some("proc"), "/proc", Some("proc"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC, NONE)?;

    // Open every source and resolve every target first, since one mount may hide the next one's paths.
    let mut binds = Vec::new();
    for (source, target) in boot.binds.iter().map(|(from, to)| (from, to)).chain(boot.kept.iter().map(|it| (it, it))) {
        let named = |cause: io::Error| io::Error::new(cause.kind(), format!("{}: {cause}", source.display()));
        let resolved_target = target.canonicalize().unwrap_or_else(|_| target.clone());
        binds.push((File::open(source).map_err(named)?, resolved_target, source == target));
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
    // Shared mounts, as under systemd, for pods that use mount propagation. They are slaves too, so nothing propagates
    // back to this machine.
    Ok(mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SHARED, NONE)?)
}

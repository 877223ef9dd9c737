//! The process that Mesos starts and watches. Its death ends every pod, so it does almost nothing: it has one thread,
//! and keeps a child and a warden alive.

mod heartbeat;
mod janitor;
mod succession;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::mem::ManuallyDrop;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use mesolet_daemon::DirLock;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use tracing::{error, warn};

use self::heartbeat::Heartbeat;
use self::janitor::Janitor;
use self::succession::Succession;
use crate::environment::Environment;
use crate::handover::{self, CRASH_LOOP, CRASH_WINDOW, Ending, Handover, Program, Role, word};
use crate::{Error, Options, mounts, root};

/// Between tries at starting a process that could not be started, or a warden that died before it stood guard.
const RETRY: Duration = Duration::from_millis(200);
const WARDEN_TRIES: u32 = 3;

struct Supervisor {
    signals: SignalFd,
    /// Never unlocked, since the warden shares it.
    lock: Option<ManuallyDrop<DirLock>>,
    sandbox: File,
    agent_socket_directory: Option<File>,
    lifeline: (PipeReader, PipeWriter),
    shutdown_fd: Option<OwnedFd>,
    heartbeat: Option<Duration>,
    child: Option<Child>,
    warden: Option<Warden>,
    /// A warden that is silent or from before an upgrade, until the new one stands guard.
    outgoing: Option<Warden>,
    /// Until the first warden stands guard.
    janitor: Option<Janitor>,
    /// An upgrade's warden has failed, so they come from this program.
    own_wardens: bool,
    succession: Succession,
    /// When to start whichever of the two is missing.
    retry: Instant,
    crashes: VecDeque<Instant>,
    /// `None` once any warden has stood guard.
    failed_wardens: Option<u32>,
    fault: Option<String>,
    leaving: bool,
}

struct Child {
    pid: Pid,
    /// `None` once it has closed.
    line: Option<UnixStream>,
    /// It was started only to tell of a fault.
    last: bool,
    /// It was killed for not coming up in time.
    late: bool,
    heartbeat: Heartbeat,
}

struct Warden {
    line: UnixStream,
    on_guard: bool,
    heartbeat: Heartbeat,
}

pub(crate) fn run(options: &Options, environment: &Environment, shutdown_fd: Option<RawFd>) -> Result<Ending, Error> {
    // First, before this process can open something under that number.
    let shutdown_fd = shutdown_fd.map(|fd| handover::take(fd).map_err(|_| Error::ShutdownFd(fd))).transpose()?;
    let sandbox = File::open(".")?;
    let socket_directory = environment.client.domain_socket.as_deref().and_then(Path::parent);
    let agent_socket_directory = socket_directory.and_then(|directory| File::open(Path::new(".").join(directory)).ok());
    if let Err(error) = mounts::join_runtime(&options.runtime) {
        warn!("cannot join the container runtime's mount namespace: {error}");
    }
    // The other two inherit it. Where it is forbidden, the kubelet says so.
    _ = fs::write("/proc/self/oom_score_adj", options.node.oom_score_adj.to_string());
    let janitor = options.temporary_root.then(|| Janitor::start(options, environment));
    let mut janitor = janitor.and_then(|it| it.inspect_err(|error| warn!("cannot start the janitor: {error}")).ok());
    let (lock, fault) = match root::claim(options, &environment.sandbox) {
        Ok(lock) => (Some(ManuallyDrop::new(lock)), None),
        Err(fault) => {
            janitor.take().into_iter().for_each(Janitor::relieve);
            (None, Some(fault))
        }
    };
    let signals = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block().map_err(io::Error::from)?;
    let mut supervisor = Supervisor {
        signals: SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
            .map_err(io::Error::from)?,
        lock,
        sandbox,
        agent_socket_directory,
        lifeline: io::pipe()?,
        shutdown_fd,
        heartbeat: handover::heartbeat_interval(options.hang_timeout),
        child: None,
        warden: None,
        outgoing: None,
        janitor,
        own_wardens: false,
        succession: Succession::default(),
        retry: Instant::now(),
        crashes: VecDeque::new(),
        failed_wardens: Some(0),
        fault,
        leaving: false,
    };
    let ending = loop {
        supervisor.start_what_is_missing();
        supervisor.wait()?;
        supervisor.hear_warden();
        supervisor.hear_child();
        if let Some(ending) = supervisor.hear_signals(options) {
            break ending;
        }
    };
    supervisor.finish(options, ending)?;
    Ok(ending)
}

impl Supervisor {
    fn spawn(&self, role: Role) -> io::Result<(Pid, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let lifeline = if role == Role::Warden { self.lifeline.0.as_raw_fd() } else { self.lifeline.1.as_raw_fd() };
        let handover = Handover {
            lock: self.lock.as_ref().map(|lock| lock.as_fd().as_raw_fd()),
            agent_socket_directory: self.agent_socket_directory.as_ref().map(File::as_raw_fd),
            fault: self.fault.clone(),
            upgrade: self.succession.attempt(),
            ..Handover::new(theirs.as_raw_fd(), lifeline, self.sandbox.as_raw_fd())
        };
        let own = Program::default();
        let program = match role {
            Role::Child => self.succession.child(),
            Role::Warden if self.own_wardens => &own,
            Role::Warden => self.succession.warden(),
        };
        Ok((handover.spawn(program, role)?, ours))
    }

    fn spawn_warden(&self) -> io::Result<Warden> {
        let line = self.spawn(Role::Warden)?.1;
        Ok(Warden { line, on_guard: false, heartbeat: Heartbeat::new(self.heartbeat, Instant::now()) })
    }

    fn lacks_warden(&self) -> bool {
        self.warden.is_none() && self.lock.is_some() && self.failed_wardens != Some(WARDEN_TRIES)
    }

    /// A machine that is out of memory or process IDs is no reason to end the pods, so it is tried again.
    fn start_what_is_missing(&mut self) {
        if Instant::now() < self.retry {
            return;
        }
        let mut start = || {
            if self.child.is_none() {
                let (pid, line) = self.spawn(Role::Child)?;
                let heartbeat = Heartbeat::new(self.heartbeat, Instant::now());
                self.child = Some(Child { pid, line: Some(line), last: self.fault.is_some(), late: false, heartbeat });
                if self.warden.iter().chain(&self.outgoing).any(|warden| warden.on_guard) {
                    self.tell_child(word::GUARDED);
                }
                if self.leaving {
                    self.tell_child(word::LEAVING);
                }
            }
            if self.lacks_warden() {
                self.warden = Some(self.spawn_warden()?);
            }
            io::Result::Ok(())
        };
        if let Err(error) = start() {
            error!("cannot start a process: {error}");
            if self.child.is_none() && self.succession.trial_ends().is_some() {
                self.succession.go_back(Instant::now(), format!("could not be started: {error}"));
                return;
            }
            self.own_wardens |= self.child.is_some();
            self.retry = Instant::now() + RETRY;
        }
    }

    fn wait(&self) -> io::Result<()> {
        let retry = (self.child.is_none() || self.lacks_warden()).then_some(self.retry);
        let trial = self.child.as_ref().filter(|child| !child.late).and(self.succession.trial_ends());
        let heartbeats = self.child.iter().map(|it| &it.heartbeat).chain(self.warden.iter().map(|it| &it.heartbeat));
        let due = heartbeats.filter_map(Heartbeat::deadline).chain(retry).chain(trial).min();
        // Rounded up, or the last millisecond would be spent spinning.
        let left = due.map(|due| due.saturating_duration_since(Instant::now()) + Duration::from_millis(1));
        let lines =
            self.child.iter().flat_map(|child| &child.line).chain(self.warden.iter().map(|warden| &warden.line));
        let sources = lines.map(AsFd::as_fd).chain([self.signals.as_fd()]);
        let mut sources: Vec<_> = sources.map(|source| PollFd::new(source, PollFlags::POLLIN)).collect();
        match poll(&mut sources, left.map_or(PollTimeout::NONE, |left| left.try_into().unwrap_or(PollTimeout::MAX))) {
            Ok(_) | Err(Errno::EINTR | Errno::ENOMEM) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn tell_child(&self, word: u8) {
        _ = self.child.iter().flat_map(|child| &child.line).try_for_each(|mut line| line.write_all(&[word]));
    }

    fn hear_warden(&mut self) {
        let Some(warden) = &mut self.warden else { return };
        match listen(&warden.line) {
            Some(words) if words.contains(&word::GUARDED) => {
                (warden.on_guard, self.failed_wardens) = (true, None);
                // The warden of an earlier release sends no heartbeats.
                let interval = self.heartbeat.filter(|_| words.contains(&word::ALIVE));
                warden.heartbeat = Heartbeat::new(interval, Instant::now());
                self.janitor.take().into_iter().for_each(Janitor::relieve);
                self.tell_child(word::GUARDED);
                self.outgoing.take().into_iter().for_each(Warden::relieve);
            }
            Some(words) => {
                if warden.heartbeat.has_stopped(!words.is_empty(), Instant::now()) {
                    error!("the warden has been silent for as long as --hang-timeout, and is replaced");
                    // If it is only stopped, it still wakes at this process's death, so it guards until the next does.
                    if warden.on_guard && self.outgoing.is_none() {
                        self.outgoing = self.warden.take();
                    }
                    self.warden.take().into_iter().for_each(Warden::relieve);
                }
            }
            None => {
                warn!("the warden has died");
                if !warden.on_guard {
                    (self.retry, self.own_wardens) = (Instant::now() + RETRY, true);
                }
                self.warden = self.outgoing.take();
                self.failed_wardens = self.failed_wardens.map(|count| count + 1);
                if self.failed_wardens == Some(WARDEN_TRIES) {
                    let fault = "the executor's warden cannot start, and without it pods would outlive their tasks";
                    self.fault = Some(format!("{fault}; see stderr in the executor's sandbox"));
                    _ = self.child.as_ref().map(|child| kill(child.pid, Signal::SIGKILL));
                }
            }
        }
    }

    fn hear_child(&mut self) {
        let Some(child) = &mut self.child else { return };
        let words = child.line.as_ref().and_then(listen);
        if words.is_none() {
            child.line = None;
        }
        let words = words.unwrap_or_default();
        let now = Instant::now();
        if child.heartbeat.has_stopped(!words.is_empty(), now) {
            error!("the child has been silent for as long as --hang-timeout, and is killed");
            _ = kill(child.pid, Signal::SIGKILL);
        }
        if words.contains(&word::UP) && !child.late && self.succession.came_up(now) {
            // It must know how to remove whatever the new child makes.
            self.outgoing = self.outgoing.take().or_else(|| self.warden.take_if(|warden| warden.on_guard));
            self.own_wardens = false;
        } else if !child.late && self.succession.trial_ends().is_some_and(|end| end <= now) {
            child.late = true;
            _ = kill(child.pid, Signal::SIGKILL);
        }
        if words.contains(&word::BLAMED) {
            self.crashes.pop_back();
            // The earlier program could handle that pod, so the upgrade is given up before the pod is.
            let failure = "crashed while it handled a pod".to_owned();
            if self.succession.trial_ends().is_none() && self.succession.go_back(now, failure) {
                _ = kill(child.pid, Signal::SIGKILL);
            }
        }
        if words.contains(&word::LEAVING) {
            (self.leaving, self.shutdown_fd) = (true, None);
        }
    }

    fn hear_signals(&mut self, options: &Options) -> Option<Ending> {
        while let Ok(Some(signal)) = self.signals.read_signal() {
            if signal.ssi_signo != Signal::SIGCHLD as u32 {
                (self.leaving, self.shutdown_fd) = (true, None);
                self.tell_child(word::LEAVING);
            }
        }
        loop {
            let status =
                waitpid(None, Some(WaitPidFlag::WNOHANG)).ok().filter(|status| *status != WaitStatus::StillAlive)?;
            let Some(child) = self.child.take_if(|child| status.pid() == Some(child.pid)) else { continue };
            let on_trial = self.succession.trial_ends().is_some();
            let how = match status {
                WaitStatus::Exited(_, code) if code == Ending::MadeWay as i32 && !on_trial => {
                    self.succession.begin(&options.node.root_dir, &self.sandbox);
                    continue;
                }
                // A child on trial has no say in the pods' end, unless that had begun.
                WaitStatus::Exited(_, code) if Ending::from_code(code).is_some() && (self.leaving || !on_trial) => {
                    return Ending::from_code(code);
                }
                WaitStatus::Exited(_, code) => format!("exit code {code}"),
                WaitStatus::Signaled(_, signal, _) => signal.to_string(),
                other => format!("{other:?}"),
            };
            error!("the child has ended with {how}");
            if on_trial {
                let late = "did not come up within --upgrade-timeout".to_owned();
                self.succession.go_back(Instant::now(), if child.late { late } else { format!("ended with {how}") });
                continue;
            } else if child.last {
                return Some(Ending::Uncleared);
            }
            self.crashes.retain(|crash| crash.elapsed() < CRASH_WINDOW);
            self.crashes.push_back(Instant::now());
            if self.crashes.len() >= CRASH_LOOP {
                let failure = format!("crashed {CRASH_LOOP} times within a minute, at last with {how}");
                if self.succession.go_back(Instant::now(), failure.clone()) {
                    self.crashes.clear();
                } else {
                    self.fault.get_or_insert(format!("the executor {failure}; see stderr in its sandbox"));
                }
            }
        }
    }

    /// Mesos hands the tasks' resources on as soon as this process exits, so it waits until the warden is done.
    fn finish(mut self, options: &Options, ending: Ending) -> io::Result<()> {
        self.shutdown_fd = None;
        self.hear_warden();
        if let Some(outgoing) = self.outgoing.take() {
            self.warden.replace(outgoing).into_iter().for_each(Warden::relieve);
        }
        // Twice, since the first may only bring the last heartbeats of one that has died.
        self.warden.take_if(|warden| listen(&warden.line).and(listen(&warden.line)).is_none());
        if self.lacks_warden() {
            self.warden = Some(self.spawn_warden()?);
        }
        let Some(Warden { mut line, .. }) = self.warden else {
            return if self.lock.is_some() { root::leave(options) } else { Ok(()) };
        };
        if ending != Ending::Uncleared {
            self.lifeline.1.write_all(&[word::CLEARED])?;
        }
        drop(self.lifeline);
        _ = line.shutdown(Shutdown::Write);
        line.set_nonblocking(false)?;
        line.read_to_end(&mut Vec::new()).map(drop)
    }
}

impl Warden {
    fn relieve(mut self) {
        _ = self.line.write_all(&[word::RELIEVED]);
    }
}

/// What has been said since the last time, or `None` if the other end has gone.
fn listen(mut line: &UnixStream) -> Option<Vec<u8>> {
    let mut words = Vec::new();
    let open = line.read_to_end(&mut words).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
    (open || !words.is_empty()).then_some(words)
}

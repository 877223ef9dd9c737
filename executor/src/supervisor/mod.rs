//! The process that Mesos starts and watches. Its death ends every pod, so it does almost nothing: it has one thread,
//! and keeps a child and a warden alive.

mod heartbeat;
mod root_guard;
mod spawn;
mod versions;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::mem::ManuallyDrop;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use mesolet_contract::ExecutorOptions;
use mesolet_daemon::DirLock;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use tracing::{error, warn};

use self::heartbeat::Heartbeat;
use self::root_guard::RootGuard;
use self::spawn::Executable;
use self::versions::ProgramVersions;
use crate::descriptors::take_descriptor;
use crate::environment::Environment;
use crate::handover::{self, CRASH_LOOP_THRESHOLD, CRASH_WINDOW, ChildExit, Handover, ProcessRole, message};
use crate::{Error, mounts, root};

/// The pause before starting a process again, after a failed spawn or a warden that died before it was ready.
const RESPAWN_DELAY: Duration = Duration::from_millis(200);
const MAX_WARDEN_FAILURES: u32 = 3;

struct Supervisor {
    signals: SignalFd,
    /// The lock on the node's directory. It is never unlocked, since the warden shares it.
    lock: Option<ManuallyDrop<DirLock>>,
    sandbox: File,
    agent_socket_directory: Option<File>,
    exit_pipe: (PipeReader, PipeWriter),
    /// `--shutdown-fd`. Setting this to `None` closes it, which tells its other end that shutdown has begun.
    shutdown_fd: Option<OwnedFd>,
    heartbeat_interval: Option<Duration>,
    child: Option<Child>,
    warden: Option<Warden>,
    /// A warden that is hung, or runs the program from before an upgrade. It stays until its replacement is ready.
    replaced_warden: Option<Warden>,
    /// `None` once the first warden is ready.
    root_guard: Option<RootGuard>,
    /// The upgraded program's warden has failed, so wardens are started from the supervisor's program.
    use_own_warden_program: bool,
    versions: ProgramVersions,
    /// When to start a missing child or warden.
    retry_at: Instant,
    crashes: VecDeque<Instant>,
    /// How many wardens died while starting. `None` once one has been ready.
    failed_wardens: Option<u32>,
    fatal_error: Option<String>,
    shutting_down: bool,
}

struct Child {
    pid: Pid,
    /// `None` once it has closed.
    socket: Option<UnixStream>,
    /// It was started only to fail the tasks with the fatal error, and is not restarted.
    reports_fatal_error: bool,
    /// It was killed for not passing its trial within `--upgrade-timeout`.
    timed_out: bool,
    heartbeat: Heartbeat,
}

struct Warden {
    socket: UnixStream,
    is_ready: bool,
    heartbeat: Heartbeat,
}

pub(crate) fn run(
    options: &ExecutorOptions,
    environment: &Environment,
    shutdown_fd: Option<RawFd>,
) -> Result<ChildExit, Error> {
    // Taken first: if the descriptor was not inherited, a file opened below could get its number.
    let shutdown_fd = shutdown_fd.map(|fd| take_descriptor(fd).map_err(|_| Error::ShutdownFd(fd))).transpose()?;
    let sandbox = File::open(".")?;
    let socket_directory = environment.client.domain_socket.as_deref().and_then(Path::parent);
    let agent_socket_directory = socket_directory.and_then(|directory| File::open(Path::new(".").join(directory)).ok());
    if let Err(error) = mounts::join_runtime(&options.runtime) {
        warn!("cannot join the container runtime's mount namespace: {error}");
    }
    // The child and the warden inherit the score. If the write is forbidden, the kubelet logs a warning.
    _ = fs::write("/proc/self/oom_score_adj", options.node.oom_score_adj.to_string());
    let root_guard = options.temporary_root.then(|| RootGuard::start(options, environment));
    let mut root_guard = root_guard.and_then(|it| {
        it.inspect_err(|error| warn!("cannot start the process that removes a temporary --root-dir: {error}")).ok()
    });
    let (lock, fatal_error) = match root::acquire(options, &environment.sandbox) {
        Ok(lock) => (Some(ManuallyDrop::new(lock)), None),
        Err(fatal_error) => {
            root_guard.take().into_iter().for_each(RootGuard::dismiss);
            (None, Some(fatal_error.to_string()))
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
        exit_pipe: io::pipe()?,
        shutdown_fd,
        heartbeat_interval: handover::heartbeat_interval(options.hang_timeout),
        child: None,
        warden: None,
        replaced_warden: None,
        root_guard,
        use_own_warden_program: false,
        versions: ProgramVersions::default(),
        retry_at: Instant::now(),
        crashes: VecDeque::new(),
        failed_wardens: Some(0),
        fatal_error,
        shutting_down: false,
    };
    let exit = loop {
        supervisor.start_missing_processes();
        supervisor.wait()?;
        supervisor.handle_warden_messages();
        supervisor.handle_child_messages();
        if let Some(exit) = supervisor.handle_signals(options) {
            break exit;
        }
    };
    supervisor.finish(options, exit)?;
    Ok(exit)
}

impl Supervisor {
    fn spawn(&self, role: ProcessRole) -> io::Result<(Pid, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let handover = Handover {
            version: handover::VERSION,
            socket: theirs.as_raw_fd(),
            exit_pipe: if role == ProcessRole::Warden {
                self.exit_pipe.0.as_raw_fd()
            } else {
                self.exit_pipe.1.as_raw_fd()
            },
            lock: self.lock.as_ref().map(|lock| lock.as_fd().as_raw_fd()),
            sandbox: self.sandbox.as_raw_fd(),
            agent_socket_directory: self.agent_socket_directory.as_ref().map(File::as_raw_fd),
            fatal_error: self.fatal_error.clone(),
            upgrade: self.versions.attempt(),
            supports_crash_attribution: true,
        };
        let own_program = Executable::default();
        let program = match role {
            ProcessRole::Child => self.versions.child(),
            ProcessRole::Warden if self.use_own_warden_program => &own_program,
            ProcessRole::Warden => self.versions.warden(),
        };
        Ok((spawn::spawn(&handover, program, role)?, ours))
    }

    fn spawn_warden(&self) -> io::Result<Warden> {
        let socket = self.spawn(ProcessRole::Warden)?.1;
        Ok(Warden { socket, is_ready: false, heartbeat: Heartbeat::new(self.heartbeat_interval, Instant::now()) })
    }

    fn needs_warden(&self) -> bool {
        self.warden.is_none() && self.lock.is_some() && self.failed_wardens != Some(MAX_WARDEN_FAILURES)
    }

    /// A failed spawn is retried, since running out of memory or process IDs is no reason to end the pods.
    fn start_missing_processes(&mut self) {
        if Instant::now() < self.retry_at {
            return;
        }
        let mut start = || {
            if self.child.is_none() {
                let (pid, socket) = self.spawn(ProcessRole::Child)?;
                let reports_fatal_error = self.fatal_error.is_some();
                let heartbeat = Heartbeat::new(self.heartbeat_interval, Instant::now());
                self.child =
                    Some(Child { pid, socket: Some(socket), reports_fatal_error, timed_out: false, heartbeat });
                if self.warden.iter().chain(&self.replaced_warden).any(|warden| warden.is_ready) {
                    self.send_to_child(message::WARDEN_READY);
                }
                if self.shutting_down {
                    self.send_to_child(message::SHUTTING_DOWN);
                }
            }
            if self.needs_warden() {
                self.warden = Some(self.spawn_warden()?);
            }
            io::Result::Ok(())
        };
        if let Err(error) = start() {
            error!("cannot start a process: {error}");
            if self.child.is_none() && self.versions.trial_deadline().is_some() {
                self.versions.roll_back(Instant::now(), format!("could not be started: {error}"));
                return;
            }
            self.use_own_warden_program |= self.child.is_some();
            self.retry_at = Instant::now() + RESPAWN_DELAY;
        }
    }

    fn wait(&self) -> io::Result<()> {
        let retry_at = (self.child.is_none() || self.needs_warden()).then_some(self.retry_at);
        let trial = self.child.as_ref().filter(|child| !child.timed_out).and(self.versions.trial_deadline());
        let heartbeats = self.child.iter().map(|it| &it.heartbeat).chain(self.warden.iter().map(|it| &it.heartbeat));
        let due = heartbeats.filter_map(Heartbeat::deadline).chain(retry_at).chain(trial).min();
        // Rounded up, or the last millisecond would be spent spinning.
        let timeout = due.map(|due| due.saturating_duration_since(Instant::now()) + Duration::from_millis(1));
        let sockets = self.child.iter().flat_map(|it| &it.socket).chain(self.warden.iter().map(|it| &it.socket));
        let sources = sockets.map(AsFd::as_fd).chain([self.signals.as_fd()]);
        let mut sources: Vec<_> = sources.map(|source| PollFd::new(source, PollFlags::POLLIN)).collect();
        match poll(&mut sources, timeout.map_or(PollTimeout::NONE, |it| it.try_into().unwrap_or(PollTimeout::MAX))) {
            Ok(_) | Err(Errno::EINTR | Errno::ENOMEM) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn send_to_child(&self, message: u8) {
        _ = self.child.iter().flat_map(|child| &child.socket).try_for_each(|mut socket| socket.write_all(&[message]));
    }

    fn handle_warden_messages(&mut self) {
        let Some(warden) = &mut self.warden else { return };
        match read_messages(&warden.socket) {
            Some(messages) if messages.contains(&message::WARDEN_READY) => {
                (warden.is_ready, self.failed_wardens) = (true, None);
                // The warden of an earlier release sends no heartbeats.
                let interval = self.heartbeat_interval.filter(|_| messages.contains(&message::HEARTBEAT));
                warden.heartbeat = Heartbeat::new(interval, Instant::now());
                self.root_guard.take().into_iter().for_each(RootGuard::dismiss);
                self.send_to_child(message::WARDEN_READY);
                self.replaced_warden.take().into_iter().for_each(Warden::dismiss);
            }
            Some(messages) => {
                if warden.heartbeat.has_stopped(!messages.is_empty(), Instant::now()) {
                    error!("the warden has been silent for as long as --hang-timeout, and is replaced");
                    // A warden under SIGSTOP still wakes when the supervisor dies, so it is kept until its replacement
                    // is ready.
                    if warden.is_ready && self.replaced_warden.is_none() {
                        self.replaced_warden = self.warden.take();
                    }
                    self.warden.take().into_iter().for_each(Warden::dismiss);
                }
            }
            None => {
                warn!("the warden has died");
                if !warden.is_ready {
                    (self.retry_at, self.use_own_warden_program) = (Instant::now() + RESPAWN_DELAY, true);
                }
                self.warden = self.replaced_warden.take();
                self.failed_wardens = self.failed_wardens.map(|count| count + 1);
                if self.failed_wardens == Some(MAX_WARDEN_FAILURES) {
                    let cause = "the executor's warden cannot start, and without it pods would outlive their tasks";
                    self.fatal_error = Some(format!("{cause}; see stderr in the executor's sandbox"));
                    _ = self.child.as_ref().map(|child| kill(child.pid, Signal::SIGKILL));
                }
            }
        }
    }

    fn handle_child_messages(&mut self) {
        let Some(child) = &mut self.child else { return };
        let messages = child.socket.as_ref().and_then(read_messages);
        if messages.is_none() {
            child.socket = None;
        }
        let messages = messages.unwrap_or_default();
        let now = Instant::now();
        if child.heartbeat.has_stopped(!messages.is_empty(), now) {
            error!("the child has been silent for as long as --hang-timeout, and is killed");
            _ = kill(child.pid, Signal::SIGKILL);
        }
        if messages.contains(&message::TRIAL_PASSED) && !child.timed_out && self.versions.handle_trial_passed(now) {
            // The warden is replaced too, since it must be able to remove whatever the new child makes.
            self.replaced_warden = self.replaced_warden.take().or_else(|| self.warden.take_if(|it| it.is_ready));
            self.use_own_warden_program = false;
        } else if !child.timed_out && self.versions.trial_deadline().is_some_and(|end| end <= now) {
            child.timed_out = true;
            _ = kill(child.pid, Signal::SIGKILL);
        }
        if messages.contains(&message::CRASH_CAUSED_BY_POD) {
            self.crashes.pop_back();
            // Soon after an upgrade the new program is the likelier cause, so it is rolled back before the pod is
            // failed.
            let failure = "crashed while it handled a pod".to_owned();
            if self.versions.trial_deadline().is_none() && self.versions.roll_back(now, failure) {
                _ = kill(child.pid, Signal::SIGKILL);
            }
        }
        if messages.contains(&message::SHUTTING_DOWN) {
            (self.shutting_down, self.shutdown_fd) = (true, None);
        }
    }

    /// Forwards a request to stop, and reaps the child. Returns the child's exit if the executor is to exit too.
    fn handle_signals(&mut self, options: &ExecutorOptions) -> Option<ChildExit> {
        while let Ok(Some(signal)) = self.signals.read_signal() {
            if signal.ssi_signo != Signal::SIGCHLD as u32 {
                (self.shutting_down, self.shutdown_fd) = (true, None);
                self.send_to_child(message::SHUTTING_DOWN);
            }
        }
        loop {
            let status = waitpid(None, Some(WaitPidFlag::WNOHANG)).ok().filter(|it| *it != WaitStatus::StillAlive)?;
            let Some(child) = self.child.take_if(|child| status.pid() == Some(child.pid)) else { continue };
            let on_trial = self.versions.trial_deadline().is_some();
            let exit = if let WaitStatus::Exited(_, code) = status { ChildExit::from_code(code) } else { None };
            let status_text = match status {
                _ if exit == Some(ChildExit::Upgrade) && !on_trial => {
                    self.versions.begin_upgrade(&options.node.root_dir, &self.sandbox);
                    continue;
                }
                // A child on trial cannot end the executor, unless shutdown had already begun.
                _ if exit.is_some() && (self.shutting_down || !on_trial) => return exit,
                WaitStatus::Exited(_, code) => format!("exit code {code}"),
                WaitStatus::Signaled(_, signal, _) => signal.to_string(),
                other => format!("{other:?}"),
            };
            error!("the child has ended with {status_text}");
            if on_trial {
                let timed_out = child.timed_out.then(|| "did not come up within --upgrade-timeout".to_owned());
                self.versions.roll_back(Instant::now(), timed_out.unwrap_or(format!("ended with {status_text}")));
                continue;
            } else if child.reports_fatal_error {
                return Some(ChildExit::NeedsCleanup);
            }
            self.crashes.retain(|crash| crash.elapsed() < CRASH_WINDOW);
            self.crashes.push_back(Instant::now());
            if self.crashes.len() >= CRASH_LOOP_THRESHOLD {
                let failure =
                    format!("crashed {CRASH_LOOP_THRESHOLD} times within a minute, at last with {status_text}");
                if self.versions.roll_back(Instant::now(), failure.clone()) {
                    self.crashes.clear();
                } else {
                    self.fatal_error.get_or_insert(format!("the executor {failure}; see stderr in its sandbox"));
                }
            }
        }
    }

    /// Mesos offers the tasks' resources again as soon as this process exits, so it waits until the warden is done.
    fn finish(mut self, options: &ExecutorOptions, exit: ChildExit) -> io::Result<()> {
        self.shutdown_fd = None;
        self.handle_warden_messages();
        if let Some(replaced_warden) = self.replaced_warden.take() {
            self.warden.replace(replaced_warden).into_iter().for_each(Warden::dismiss);
        }
        // Reads twice, since the first read may return only the last heartbeats of a warden that has died.
        self.warden.take_if(|warden| read_messages(&warden.socket).and(read_messages(&warden.socket)).is_none());
        if self.needs_warden() {
            self.warden = Some(self.spawn_warden()?);
        }
        let Some(Warden { mut socket, .. }) = self.warden else {
            return if self.lock.is_some() { root::clean_up(options) } else { Ok(()) };
        };
        if exit != ChildExit::NeedsCleanup {
            self.exit_pipe.1.write_all(&[message::NODE_CLEAN])?;
        }
        drop(self.exit_pipe);
        _ = socket.shutdown(Shutdown::Write);
        socket.set_nonblocking(false)?;
        socket.read_to_end(&mut Vec::new()).map(drop)
    }
}

impl Warden {
    fn dismiss(mut self) {
        _ = self.socket.write_all(&[message::REPLACED]);
    }
}

/// The messages that are waiting, or `None` if the other end has closed.
fn read_messages(mut socket: &UnixStream) -> Option<Vec<u8>> {
    let mut messages = Vec::new();
    let open = socket.read_to_end(&mut messages).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
    (open || !messages.is_empty()).then_some(messages)
}

//! The process that outlives the executor, to kill its pods. They are outside Mesos's cgroups, so Mesos would not.
//!
//! It shares the lock on the node's directory, so the next executor starts only when it is done. Every container and
//! cgroup that is marked with the node key (the ID in that directory) is thus its own executor's or an earlier one's.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use mesolet_contract::ExecutorOptions;
use mesolet_kubelet::{LocalNode, may_have_pods, sweep};
use mesolet_network::cni::{NodeState, orphans};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, Pid, fork, setsid};
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use crate::checkpoint::Checkpoint;
use crate::descriptors::take_descriptor;
use crate::environment::Environment;
use crate::handover::{self, Handover, message};
use crate::{Error, cgroups, root};

/// The runtime finishes a call whose caller has died, so a container may appear after the first sweep.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// Shorter than the next executor's wait for the lock. That executor removes whatever is left.
const SWEEP_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// The libc crate lacks it.
const F_SETSIG: libc::c_int = 10;

/// Forks a process that Mesos does not kill with the executor. Returns true in that process, and false in the caller,
/// which must have one thread and must then exit.
pub(crate) fn detach(environment: &Environment) -> Result<bool, Error> {
    // Mesos's POSIX launcher kills by process tree and by session, so the process leaves both.
    #[allow(unsafe_code)]
    // SAFETY: this process has one thread.
    if let ForkResult::Parent { .. } = unsafe { fork() }.map_err(io::Error::from)? {
        return Ok(false);
    }
    setsid().map_err(io::Error::from)?;
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_set_mask().map_err(io::Error::from)?;
    std::env::set_current_dir("/")?;
    cgroups::leave(&environment.container).map_err(Error::Cgroups)?;
    Ok(true)
}

pub(crate) fn run(options: &ExecutorOptions, environment: &Environment, handover: &Handover) -> Result<(), Error> {
    if !detach(environment)? {
        return Ok(());
    }
    // An exiting supervisor waits for this socket to close.
    let supervisor = wake_on_message(take_descriptor(handover.socket)?)?;
    if wait_until_replaced(&supervisor, handover::heartbeat_interval(options.hang_timeout)) {
        return Ok(());
    }
    let mut last_message = Vec::new();
    File::from(take_descriptor(handover.exit_pipe)?).read_to_end(&mut last_message)?;

    if last_message != [message::NODE_CLEAN] {
        info!("the executor is gone, so its pods are killed");
        if let Err(error) = sweep_pods(options, environment) {
            error!("the node is left for the next executor to clear: {error}");
        }
    }
    // An earlier executor's pods may be left even if this one's child has ended cleanly. A temporary directory has no
    // next executor, so its rules would stay for good.
    if may_have_pods(&options.node.root_dir) && !options.temporary_root {
        warn!("the node's firewall and routes stay until the next executor has removed its pods");
        mesolet_network::remove_forwarding(&LocalNode::network_dir(&options.node.root_dir));
    } else {
        mesolet_network::clean_up(&LocalNode::network_dir(&options.node.root_dir));
    }
    if let Err(error) = remove_bridges(options) {
        warn!("the node's bridge is left for the next executor: {error}");
    }
    let with_path = |error| io::Error::other(format!("cannot clear {}: {error}", options.node.root_dir.display()));
    root::clean_up(options).map_err(with_path)?;
    // A pod's files can take minutes to remove. Neither the supervisor nor the next executor need wait for that.
    drop((supervisor, handover.lock.map(take_descriptor)));
    Ok(mesolet_kubelet::empty_trash(&options.node.root_dir).map_err(with_path)?)
}

/// Kills and removes every pod of this node, in at least two sweeps. It blocks.
pub(crate) fn sweep_pods(options: &ExecutorOptions, environment: &Environment) -> io::Result<()> {
    let mut node = LocalNode::open(&options.node)?;
    (node.framework, node.incarnation) = (environment.framework.to_string(), environment.executor.to_string());
    let mut runtime_options = options.runtime.clone();
    runtime_options.runtime = runtime_options.runtime.or(Checkpoint::runtime(node.root_dir()));
    let mut last_error = "the container runtime does not answer".to_owned();
    let sweeps = async {
        for attempt in 0.. {
            match sweep(&node, mesolet_runtime::connect(&runtime_options)).await {
                Ok(()) if attempt > 0 => return,
                Ok(()) => {}
                Err(error) => {
                    warn!("{error}");
                    last_error = error.to_string();
                }
            }
            sleep(SWEEP_INTERVAL).await;
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async { timeout(SWEEP_TIMEOUT, sweeps).await });
    runtime.shutdown_background();
    result.map_err(|_| io::Error::other(last_error))
}

fn remove_bridges(options: &ExecutorOptions) -> io::Result<()> {
    if options.api_server.is_none() && options.runtime.network.pod_cidr.is_none() {
        return Ok(());
    }
    let mut runtime_options = options.runtime.clone();
    runtime_options.runtime = runtime_options.runtime.or(Checkpoint::runtime(&options.node.root_dir));
    let remove = async {
        match timeout(CONNECT_TIMEOUT, mesolet_runtime::connect(&runtime_options)).await {
            Ok(Ok(runtime)) if runtime_options.network.uses_cni() => {
                runtime.collect_network_garbage(NodeState::Ended).await.map_err(io::Error::other)
            }
            // Only the runtime can say whether it still needs the bridge's file.
            _ => orphans::remove_all(None).await,
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async { timeout(2 * CONNECT_TIMEOUT, remove).await? });
    runtime.shutdown_background();
    result
}

/// Asks the kernel for SIGCONT whenever the supervisor writes or dies. A stopped warden thus wakes when it is
/// needed, although no process may be left to wake it.
fn wake_on_message(socket: OwnedFd) -> io::Result<UnixStream> {
    for (command, value) in [(libc::F_SETOWN, Pid::this().as_raw()), (F_SETSIG, libc::SIGCONT)] {
        #[allow(unsafe_code)]
        // SAFETY: both commands take a number, and the descriptor is open.
        Errno::result(unsafe { libc::fcntl(socket.as_raw_fd(), command, value) })?;
    }
    fcntl(&socket, FcntlArg::F_SETFL(OFlag::O_ASYNC | OFlag::O_NONBLOCK))?;
    Ok(socket.into())
}

/// Reports that the warden is ready, and then sends heartbeats. Returns true if the supervisor replaces the warden,
/// and false if the supervisor has gone or is exiting.
fn wait_until_replaced(mut socket: &UnixStream, heartbeat: Option<Duration>) -> bool {
    // In one write, since the supervisor expects heartbeats only if the first comes with `WARDEN_READY`.
    _ = socket.write_all(&[message::WARDEN_READY, message::HEARTBEAT]);
    let timeout = heartbeat.map_or(PollTimeout::NONE, |interval| interval.try_into().unwrap_or(PollTimeout::MAX));
    loop {
        // Waits in `poll`, because the kernel does not send the SIGCONT to a process that is blocked in `read`.
        _ = poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], timeout);
        let mut received = [0];
        match socket.read(&mut received) {
            Ok(1) if received == [message::REPLACED] => return true,
            Ok(1) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => _ = socket.write_all(&[message::HEARTBEAT]),
            _ => return false,
        }
    }
}

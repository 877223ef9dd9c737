//! The process that outlives the executor, to kill its pods. They are in no cgroup of Mesos's, so nothing else would.
//!
//! It shares the lock on the node's directory, so the next executor starts only when it is done, and all that it finds
//! under the node's key is its own executor's or older.

mod cgroups;
mod socket;

use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use mesolet_contract::ExecutorOptions;
use mesolet_kubelet::{Node, sweep};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, fork, setsid};
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use self::socket::SupervisorSocket;
use crate::checkpoint::Checkpoint;
use crate::environment::Environment;
use crate::handover::{self, Handover, message};
use crate::{Error, cluster, root};

/// The runtime finishes a call whose caller has died, so a container may appear after the first sweep.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// Shorter than the next executor's wait for the lock. That executor removes whatever is left.
const SWEEP_TIMEOUT: Duration = Duration::from_secs(30);

/// Forks a process that Mesos does not kill with the executor. Returns true in that process, and false in the caller,
/// which must have one thread and must then exit.
pub(crate) fn detach(environment: &Environment) -> Result<bool, Error> {
    // A launcher with no cgroups kills by ancestry and by session.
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
    let mut supervisor = SupervisorSocket::open(handover::take(handover.socket)?)?;
    if supervisor.wait_for_supervisor(handover::heartbeat_interval(options.hang_timeout)) {
        return Ok(());
    }
    let mut last_message = Vec::new();
    File::from(handover::take(handover.exit_pipe)?).read_to_end(&mut last_message)?;

    if last_message != [message::NODE_CLEAN] {
        info!("the executor is gone, so its pods are killed");
        if let Err(error) = clean_up(options, environment) {
            error!("the node is left for the next executor to clear: {error}");
        }
    }
    cluster::clean_up(&options.node.root_dir);
    let named = |error| io::Error::other(format!("cannot clear {}: {error}", options.node.root_dir.display()));
    root::release(options).map_err(named)?;
    // A pod's files can take minutes to remove. Neither the supervisor nor the next executor need wait for that.
    drop((supervisor, handover.lock.map(handover::take)));
    Ok(mesolet_kubelet::empty_trash(&options.node.root_dir).map_err(named)?)
}

/// Kills and removes every pod under the node's key. It blocks.
pub(crate) fn clean_up(options: &ExecutorOptions, environment: &Environment) -> io::Result<()> {
    let mut node = Node::open(&options.node)?;
    (node.framework, node.incarnation) = (environment.framework.to_string(), environment.executor.to_string());
    let mut runtime_options = options.runtime.clone();
    runtime_options.runtime = runtime_options.runtime.or(Checkpoint::runtime(node.root_dir()));
    let mut last_error = "the container runtime does not answer".to_owned();
    let sweeps = async {
        let mut first = true;
        loop {
            match sweep(&node, mesolet_runtime::connect(&runtime_options)).await {
                Ok(()) if !first => return,
                Ok(()) => {}
                Err(error) => {
                    warn!("{error}");
                    last_error = error.to_string();
                }
            }
            first = false;
            sleep(SWEEP_INTERVAL).await;
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async { timeout(SWEEP_TIMEOUT, sweeps).await });
    runtime.shutdown_background();
    result.map_err(|_| io::Error::other(last_error))
}

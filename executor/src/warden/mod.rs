//! The process that outlives the executor, to kill its pods. They are in no cgroup of Mesos's, so nothing else would.
//!
//! It shares the lock on the node's directory, so the next executor starts only when it is done, and all that it finds
//! under the node's key is its own executor's or older.

mod cgroups;
mod line;

use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use mesolet_kubelet::{Node, sweep};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, fork, setsid};
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use self::line::Line;
use crate::checkpoint::Checkpoint;
use crate::environment::Environment;
use crate::handover::{self, Handover, word};
use crate::{Error, Options, cluster, root};

/// The runtime finishes a call whose caller has died, so a container may appear after the first sweep.
const SETTLE: Duration = Duration::from_secs(1);
/// Less than the next executor waits for the lock. That one removes whatever is left.
const PATIENCE: Duration = Duration::from_secs(30);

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

pub(crate) fn run(options: &Options, environment: &Environment, handover: &Handover) -> Result<(), Error> {
    if !detach(environment)? {
        return Ok(());
    }
    // It stays open to the end, which a supervisor that is exiting waits for.
    let mut supervisor = Line::open(handover::take(handover.line)?)?;
    if supervisor.stand_guard(handover::heartbeat_interval(options.hang_timeout)) {
        return Ok(());
    }
    let mut last_words = Vec::new();
    File::from(handover::take(handover.lifeline)?).read_to_end(&mut last_words)?;

    if last_words != [word::CLEARED] {
        info!("the executor is gone, so its pods are killed");
        if let Err(error) = clear(options, environment) {
            error!("the node is left for the next executor to clear: {error}");
        }
    }
    cluster::clean_up(&options.node.root_dir);
    let named = |error| io::Error::other(format!("cannot clear {}: {error}", options.node.root_dir.display()));
    root::leave(options).map_err(named)?;
    // A pod's files can take minutes to remove. Neither the supervisor nor the next executor need wait for that.
    drop((supervisor, handover.lock.map(handover::take)));
    Ok(mesolet_kubelet::empty_trash(&options.node.root_dir).map_err(named)?)
}

/// Kills and removes every pod under the node's key. It blocks.
pub(crate) fn clear(options: &Options, environment: &Environment) -> io::Result<()> {
    let mut node = Node::open(&options.node)?;
    (node.framework, node.incarnation) = (environment.framework.to_string(), environment.executor.to_string());
    let mut containers = options.runtime.clone();
    containers.runtime = containers.runtime.or(Checkpoint::runtime(node.root_dir()));
    let mut trouble = "the container runtime does not answer".to_owned();
    let sweeps = async {
        let mut first = true;
        loop {
            match sweep(&node, mesolet_runtime::connect(&containers)).await {
                Ok(()) if !first => return,
                Ok(()) => {}
                Err(error) => {
                    warn!("{error}");
                    trouble = error.to_string();
                }
            }
            first = false;
            sleep(SETTLE).await;
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async { timeout(PATIENCE, sweeps).await });
    runtime.shutdown_background();
    result.map_err(|_| io::Error::other(trouble))
}

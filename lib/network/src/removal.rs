//! Undoes the recorded changes to the machine.

use std::path::Path;
use std::{fs, io, thread};

use tracing::warn;

use crate::changes::{Changes, FILE};
use crate::{load_balancer, nft, peering, proxy_rules};

/// Removes the routes and rules that [`crate::run`] made with this directory, kube-proxy's among them. It is for a
/// node's final shutdown, once `run` has stopped. It blocks, and logs failures.
pub fn clean_up(state_dir: &Path) {
    block_on(state_dir, undo(state_dir));
}

/// Like [`clean_up`], for a node whose pods may still run. Only the forwarding of Services' ports goes, since those are
/// free for other programs now.
pub fn remove_forwarding(state_dir: &Path) {
    block_on(state_dir, async {
        let Some(changes) = Changes::read(state_dir) else { return };
        let mut outcome = Ok(());
        if let Some(tag) = changes.tables {
            outcome =
                nft::Tables::new(tag, &[load_balancer::PURPOSE]).apply(Vec::new()).await.map_err(io::Error::other);
        }
        if let Some(program) = &changes.proxy {
            outcome = outcome.and(proxy_rules::remove(program, changes.proxy_start).await);
        }
        if let Err(error) = outcome {
            warn!("some of the rules for Services are left: {error}");
        }
    });
}

fn block_on(state_dir: &Path, removal: impl Future<Output = ()> + Send) {
    if !state_dir.join(FILE).exists() {
        return;
    }
    // On a thread of its own, since the caller may be inside a tokio runtime.
    let run = || tokio::runtime::Builder::new_current_thread().enable_all().build().map(|it| it.block_on(removal));
    match thread::scope(|scope| scope.spawn(run).join()) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => warn!("cannot remove the node's routes and rules: {error}"),
        Err(panic) => std::panic::resume_unwind(panic),
    }
}

/// The record stays if some of it could not be undone, for the next executor.
pub(crate) async fn undo(state_dir: &Path) {
    let Some(changes) = Changes::read(state_dir) else { return };
    let mut outcome = Ok(());
    if let Some((tag, pods)) = changes.peering {
        outcome = outcome.and(peering::remove(tag, pods).await);
    }
    if let Some(tag) = changes.tables {
        outcome = outcome.and(nft::remove_all(tag).await.map_err(io::Error::other));
    }
    if let Some(program) = &changes.proxy {
        outcome = outcome.and(proxy_rules::remove(program, changes.proxy_start).await);
    }
    match outcome {
        Ok(()) => _ = fs::remove_file(state_dir.join(FILE)),
        Err(error) => warn!("some of the node's rules are left: {error}"),
    }
}

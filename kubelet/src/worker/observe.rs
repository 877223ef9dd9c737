//! Asking the runtime what has become of a pod's sandboxes and containers.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use futures::future::try_join_all;
use mesolet_daemon::crash;
use mesolet_pod::PodExt;
use mesolet_runtime::{ContainerState, Exit, Result};

use super::Errand;
use crate::labels::{self, Mark};
use crate::logs;
use crate::plan::{Input, KnownState, Live, Observation};

const MESSAGE_BYTES: u64 = 4096;
const MESSAGE_LOG_LINES: usize = 80;
const MESSAGE_LOG_BYTES: usize = 2048;

impl Errand {
    pub(super) async fn look_at(&self, live: Live) -> Result<Observation> {
        let runtime = &self.host().runtime;
        let found = match &live {
            Live::Sandbox(id) => {
                let marked = runtime.sandbox(id).await?.and_then(|status| Some((Mark::read(&status.labels)?, status)));
                marked.map(|seen| Observation::Sandbox(Box::new(seen)))
            }
            Live::Container(id) => {
                let mut marked = runtime.container(id).await?.and_then(|it| Some((Mark::read(&it.labels)?, it)));
                if let Some((mark, status)) = &mut marked
                    && let (ContainerState::Exited(exit), Some(container)) = (&mut status.state, &mark.container)
                {
                    self.add_termination_message(exit, &container.name, mark.attempt).await;
                }
                marked.map(|seen| Observation::Container(Box::new(seen)))
            }
        };
        Ok(found.unwrap_or(Observation::Missing(live)))
    }

    pub(super) async fn relist(&self, known: KnownState) -> Input {
        let listed = self.discover(known).await;
        Input::Listed(listed.inspect_err(|error| self.complain("list its containers", error)).ok())
    }

    async fn discover(&self, known: KnownState) -> Result<Vec<Observation>> {
        let (host, uid) = (self.host(), self.bundle.uid());
        let listing = host.runtime.list(&labels::pod_selector(&host.node, uid)).await?;
        let mut wanted = known.live;
        if !known.creating_sandbox {
            wanted.extend(listing.sandboxes.into_iter().map(|sandbox| Live::Sandbox(sandbox.id)));
        }
        wanted
            .extend(known.containers.iter().filter(|(_, exited)| !**exited).map(|(id, _)| Live::Container(id.clone())));
        for listed in listing.containers.into_iter().filter(|listed| !known.containers.contains_key(&listed.id)) {
            let Some(Mark { attempt, container: Some(container), .. }) = Mark::read(&listed.labels) else { continue };
            if !known.creating.contains(&container.name) {
                let log = logs::path(&host.node, &self.pod().full_name(), uid, &container.name, attempt);
                host.runtime.adopt_container(&listed.id, &log).await?;
                wanted.insert(Live::Container(listed.id));
            }
        }
        try_join_all(wanted.into_iter().map(|live| self.look_at(live))).await
    }

    async fn add_termination_message(&self, exit: &mut Exit, container: &str, attempt: u32) {
        let (node, uid) = (&self.host().node, self.bundle.uid());
        let file = node.termination_log(uid, container, attempt);
        let log = logs::path(node, &self.pod().full_name(), uid, container, attempt);
        let policy = self.container(container).and_then(|spec| spec.termination_message_policy.as_deref());
        let falls_back = exit.code != 0 && policy == Some("FallbackToLogsOnError");
        let read = move || match file_tail(&file).unwrap_or_default() {
            message if message.is_empty() && falls_back => logs::tail(&log, MESSAGE_LOG_LINES, MESSAGE_LOG_BYTES).ok(),
            message => Some(message),
        };
        let message = crash::spawn_blocking(read).await.ok().flatten().unwrap_or_default();
        if !exit.message.is_empty() && !message.is_empty() {
            exit.message.push_str(": ");
        }
        exit.message.push_str(&String::from_utf8_lossy(&message));
    }

    /// For a failure that the planner answers by trying again.
    pub(super) fn complain(&self, doing: &str, error: &dyn std::fmt::Display) {
        tracing::warn!(pod = %self.pod().full_name(), "could not {doing}, and will try again: {error}");
    }
}

fn file_tail(path: &Path) -> io::Result<Vec<u8>> {
    // The pod may own the file, and a lease on it would hold up an ordinary `open`.
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(path)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(MESSAGE_BYTES)))?;
    let mut tail = Vec::new();
    file.take(MESSAGE_BYTES).read_to_end(&mut tail)?;
    Ok(tail)
}

//! Follows one task: its output and events through the agent's `READ_FILE`, and its statuses, merged in order.

use std::time::Duration;

use anyhow::anyhow;
use mesolet_contract::output::{Entry, MAX_READ_BYTES, Reader};
use mesolet_contract::{StatusUpdate, sandbox_path};
use mesolet_daemon::Backoff;
use mesolet_pod::NamespacedName;
use mesolet_proto::client::{self, AgentClient};
use mesolet_scheduler::one_shot::LaunchedTask;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use super::event::{RunEvent, Step};
use super::outcome::SETUP_FAILURES;
use super::steps::StepTracker;

/// Mesos has no way to wait for a file to grow. A status update also wakes the reader, so a pod's end is not delayed.
const POLL: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(100));
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// A shorter outage of the agent, such as a restart, gets no warning.
const WARN_AFTER: Duration = Duration::from_secs(5);
/// How long the end of the output is waited for once the task has ended.
const FINAL_READ_TIMEOUT: Duration = Duration::from_secs(20);
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const LOG_TAIL_BYTES: u64 = 4096;
const LOG_TAIL_LINES: usize = 5;

/// A task's latest state. A slow follower skips the ones before.
#[derive(Clone, Debug, Default)]
pub(super) struct TaskUpdate {
    pub(super) progress: Option<StatusUpdate>,
    /// Set when the task has ended.
    pub(super) end: Option<TaskEnd>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct TaskEnd {
    pub(super) last_step: Option<(Step, String)>,
    /// The executor died, and only its log can say why.
    pub(super) show_executor_log: bool,
    /// The agent is gone, or the task never began.
    pub(super) no_output: bool,
}

pub(super) struct Follower {
    pub(super) pod: NamespacedName,
    pub(super) framework: String,
    pub(super) launch: Box<LaunchedTask>,
    pub(super) agent: AgentClient,
    pub(super) events: mpsc::Sender<RunEvent>,
    /// Reports the errors that end the run to the session.
    pub(super) fatal_errors: mpsc::Sender<(NamespacedName, String)>,
    pub(super) steps: StepTracker,
    pub(super) updates: watch::Receiver<TaskUpdate>,
}

impl Follower {
    pub(super) async fn run(mut self) {
        let LaunchedTask { offered, taken, node, .. } = &*self.launch;
        let (offer, launch) = (format!("{offered} on {node}"), format!("a task with {taken}"));
        self.send_steps([(Step::Offer, offer), (Step::Launch, launch)]).await;
        // There is nothing to read before the executor has answered.
        _ = self.updates.changed().await;
        let (mut reader, mut poll) = (Some(Reader::new(&self.launch.task)), POLL);
        // Since when reads have failed, and whether the user has been warned.
        let mut outage: Option<(Instant, bool)> = None;
        loop {
            let TaskUpdate { progress, end } = self.updates.borrow_and_update().clone();
            if end.as_ref().is_some_and(|end| end.no_output) {
                reader = None;
            }
            let pause = match self.read_new_output(&mut reader).await {
                Ok(got_output) => {
                    outage = None;
                    if got_output {
                        poll.reset();
                    }
                    poll.next_delay()
                }
                Err(cause) => {
                    let (since, warned) = outage.get_or_insert((Instant::now(), false));
                    if end.is_some() && since.elapsed() > FINAL_READ_TIMEOUT {
                        reader = None;
                        self.send_steps([(Step::Warning, format!("the end of its output is missing: {cause}"))]).await;
                    } else if since.elapsed() > WARN_AFTER && !std::mem::replace(warned, true) {
                        self.send_steps([(Step::Warning, format!("its output is held up: {cause}"))]).await;
                    }
                    RETRY_INTERVAL
                }
            };
            if end.is_some() && outage.is_some() && reader.is_some() {
                sleep(pause).await;
                continue;
            }
            let lines = progress.map(|progress| self.steps.handle_status(&progress)).unwrap_or_default();
            self.send_steps(lines).await;
            if let Some(end) = end {
                if end.show_executor_log {
                    let lines = timeout(WARN_AFTER, self.executor_log()).await.ok().flatten();
                    self.send_steps(lines.unwrap_or_default()).await;
                }
                return self.send_steps(end.last_step).await;
            }
            if let Ok(Err(_)) = timeout(pause, self.updates.changed()).await {
                return;
            }
        }
    }

    /// Reads all new output, and returns whether there was any. After a permanent error, `reader` is set to `None`.
    async fn read_new_output(&mut self, reader: &mut Option<Reader>) -> anyhow::Result<bool> {
        let mut got_output = false;
        while let Some(active) = reader.as_mut().filter(|active| !active.ended()) {
            let (file, offset) = active.next_read();
            let fed = match self.read(&file, offset, MAX_READ_BYTES as u64).await {
                Ok(piece) => active.handle_read(piece.map(|(_, data)| data).as_deref()).map_err(anyhow::Error::from),
                Err(error) if error.downcast_ref().is_some_and(client::Error::is_permanent) => Err(error),
                Err(error) => return Err(error),
            };
            let entries = match fed {
                Ok(entries) => entries,
                Err(cause) => {
                    let text = format!("cannot read its output from the agent: {cause}");
                    _ = self.fatal_errors.try_send((self.pod.clone(), text));
                    *reader = None;
                    return Ok(false);
                }
            };
            got_output |= !entries.is_empty();
            for entry in entries {
                self.handle_entry(entry).await;
            }
            if active.caught_up() {
                break;
            }
        }
        Ok(got_output)
    }

    /// The file's size and a piece of it. `None` if there is no such file.
    async fn read(&self, file: &str, offset: u64, length: u64) -> anyhow::Result<Option<(u64, Vec<u8>)>> {
        let path = sandbox_path(&self.framework, self.launch.executor.as_str(), file);
        let answer = timeout(READ_TIMEOUT, self.agent.read_file(&path, offset, Some(length))).await;
        let piece = answer.map_err(|_| anyhow!("the agent does not answer"))??;
        Ok(piece.map(|piece| (piece.size, piece.data)))
    }

    async fn handle_entry(&mut self, entry: Entry) {
        let pod = self.pod.clone();
        match entry {
            Entry::Output { container, bytes, .. } => self.send(RunEvent::Output { pod, container, bytes }).await,
            Entry::Pull { image, done, total } => self.send(RunEvent::Pull { pod, image, done, total }).await,
            Entry::Event { reason, message, .. } if SETUP_FAILURES.contains(&&*reason) && !self.steps.has_started() => {
                _ = self.fatal_errors.try_send((pod, format!("{message} ({reason})")));
            }
            Entry::Event { container, warning, reason, message } => {
                let line = self.steps.handle_event(container.as_deref(), warning, &reason, &message);
                let Some((step, text)) = line else { return };
                let (deferred, latest) = (self.steps.take_deferred(), self.updates.borrow().progress.clone());
                self.send_steps(deferred).await;
                if let (Step::Start | Step::Restart, Some(name), Some(progress)) = (&step, &container, latest) {
                    let exits = self.steps.exits_before_start(name, &progress);
                    self.send_steps(exits).await;
                }
                self.send_steps([(step, text)]).await;
            }
            Entry::Skipped => self.send_steps([(Step::Warning, "some of its output is lost here".to_owned())]).await,
            Entry::End => {}
        }
    }

    async fn executor_log(&self) -> Option<Vec<(Step, String)>> {
        let (size, _) = self.read("stderr", 0, 0).await.ok()??;
        let (_, tail) = self.read("stderr", size.saturating_sub(LOG_TAIL_BYTES), LOG_TAIL_BYTES).await.ok()??;
        let warning = |line: &str| (Step::Warning, format!("from the executor's log: {line}"));
        let lines: Vec<_> = String::from_utf8_lossy(&tail).lines().map(warning).collect();
        Some(lines[lines.len().saturating_sub(LOG_TAIL_LINES)..].to_vec())
    }

    async fn send_steps(&self, steps: impl IntoIterator<Item = (Step, String)>) {
        for (step, text) in steps {
            self.send(RunEvent::Step { pod: Some(self.pod.clone()), step, text }).await;
        }
    }

    async fn send(&self, event: RunEvent) {
        _ = self.events.send(event).await;
    }
}

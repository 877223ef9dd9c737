//! Follows one task: its output and events through the agent's `READ_FILE`, and its statuses, told in one order.

use std::time::Duration;

use mesolet_contract::output::{Entry, PIECE, Reader};
use mesolet_contract::{Progress, sandbox_path};
use mesolet_daemon::Backoff;
use mesolet_pod::PodName;
use mesolet_proto::client::AgentClient;
use mesolet_proto::v1::TaskState;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use super::story::Story;
use super::verdict::is_pod_obstacle;
use super::{Report, Step};
use crate::core::Launch;

/// Mesos has no way to wait for a file to grow. A status wakes the reader too, so no pod's end waits for this.
const POLL: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(100));
const RETRY: Duration = Duration::from_millis(250);
/// An agent that restarts is back before anyone is told.
const QUIET_OUTAGE: Duration = Duration::from_secs(5);
/// How long the end of the output is waited for once the task has ended.
const LAST_OUTAGE: Duration = Duration::from_secs(20);
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const LOG_TAIL_BYTES: u64 = 4096;
const LOG_TAIL_LINES: usize = 5;

/// The latest on a task. A follower that is held up sees only that.
#[derive(Clone, Debug, Default)]
pub(super) struct News {
    pub(super) progress: Option<Progress>,
    /// Set when the task has ended.
    pub(super) end: Option<End>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct End {
    pub(super) last_word: Option<(Step, String)>,
    /// The executor died, and only its log can say why.
    pub(super) quote_executor: bool,
    /// Its agent is gone, or it never began.
    pub(super) no_output: bool,
}

pub(super) struct Follower {
    pub(super) pod: PodName,
    pub(super) framework: String,
    pub(super) launch: Launch,
    pub(super) agent: AgentClient,
    pub(super) reports: mpsc::Sender<Report>,
    /// For what keeps the pod from running.
    pub(super) obstacles: mpsc::Sender<(PodName, String)>,
    pub(super) story: Story,
}

impl Follower {
    pub(super) async fn run(mut self, opening: Vec<(Step, String)>, mut news: watch::Receiver<News>) {
        self.tell(opening).await;
        // There is nothing to read before the executor has answered.
        _ = news.changed().await;
        let (mut reader, mut poll, mut outage) = (Some(Reader::new(&self.launch.task)), POLL, None::<(Instant, bool)>);
        loop {
            let News { progress, end } = news.borrow_and_update().clone();
            if end.as_ref().is_some_and(|end| end.no_output) {
                reader = None;
            }
            let pause = match self.catch_up(&mut reader, &news).await {
                Ok(fresh) => {
                    outage = None;
                    if fresh {
                        poll.reset();
                    }
                    poll.next_delay()
                }
                Err(cause) => {
                    let (since, warned) = outage.get_or_insert((Instant::now(), false));
                    if end.is_some() && since.elapsed() > LAST_OUTAGE {
                        reader = None;
                        self.tell([(Step::Warning, format!("the end of its output is missing: {cause}"))]).await;
                    } else if since.elapsed() > QUIET_OUTAGE && !std::mem::replace(warned, true) {
                        self.tell([(Step::Warning, format!("its output is held up: {cause}"))]).await;
                    }
                    RETRY
                }
            };
            if end.is_some() && outage.is_some() && reader.is_some() {
                sleep(pause).await;
                continue;
            }
            let steps = progress.map(|progress| self.story.status(&progress)).unwrap_or_default();
            self.tell(steps).await;
            if let Some(end) = end {
                return self.close(end).await;
            }
            if let Ok(Err(_)) = timeout(pause, news.changed()).await {
                return;
            }
        }
    }

    /// Reads until nothing is new, and says whether anything was.
    async fn catch_up(&mut self, reader: &mut Option<Reader>, news: &watch::Receiver<News>) -> Result<bool, String> {
        let mut fresh = false;
        while let Some(active) = reader.as_mut().filter(|active| !active.ended()) {
            let (file, offset) = active.wanted();
            let piece = match self.read(&file, offset, PIECE as u64).await {
                Ok(piece) => piece.map(|(_, data)| data),
                Err((cause, true)) => return self.go_blind(reader, &cause),
                Err((cause, false)) => return Err(cause),
            };
            let entries = match active.feed(piece.as_deref()) {
                Ok(entries) => entries,
                Err(error) => return self.go_blind(reader, &error.to_string()),
            };
            fresh |= !entries.is_empty();
            for entry in entries {
                self.entry(entry, news).await;
            }
            if active.caught_up() {
                break;
            }
        }
        Ok(fresh)
    }

    fn go_blind(&self, reader: &mut Option<Reader>, cause: &str) -> Result<bool, String> {
        *reader = None;
        _ = self.obstacles.try_send((self.pod.clone(), format!("cannot read its output from the agent: {cause}")));
        Ok(false)
    }

    /// The file's size and a piece of it. An error says whether it is for good.
    async fn read(&self, file: &str, offset: u64, length: u64) -> Result<Option<(u64, Vec<u8>)>, (String, bool)> {
        let path = sandbox_path(&self.framework, self.launch.executor.as_str(), file);
        match timeout(READ_TIMEOUT, self.agent.read_file(&path, offset, Some(length))).await {
            Ok(Ok(piece)) => Ok(piece.map(|piece| (piece.size, piece.data))),
            Ok(Err(error)) => Err((error.to_string(), error.is_permanent())),
            Err(_) => Err(("the agent does not answer".to_owned(), false)),
        }
    }

    async fn entry(&mut self, entry: Entry, news: &watch::Receiver<News>) {
        let pod = self.pod.clone();
        match entry {
            Entry::Output { container, bytes, .. } => {
                _ = self.reports.send(Report::Output { pod, container, bytes }).await
            }
            Entry::Pull { image, done, total } => _ = self.reports.send(Report::Pull { pod, image, done, total }).await,
            Entry::Event { reason, message, .. } if is_pod_obstacle(&reason) && !self.story.has_begun() => {
                _ = self.obstacles.try_send((pod, format!("{message} ({reason})")));
            }
            Entry::Event { container, warning, reason, message } => {
                if let Some((step, text)) = self.story.event(container.as_deref(), warning, &reason, &message) {
                    let (held, latest) = (self.story.take_held(), news.borrow().progress.clone());
                    self.tell(held).await;
                    if let (Step::Start | Step::Restart, Some(name), Some(progress)) = (&step, &container, latest) {
                        let exits = self.story.exits_before_start(name, &progress);
                        self.tell(exits).await;
                    }
                    self.tell([(step, text)]).await;
                }
            }
            Entry::Skipped => self.tell([(Step::Warning, "some of its output is lost here".to_owned())]).await,
            Entry::End => {}
        }
    }

    async fn close(self, end: End) {
        if end.quote_executor {
            let lines = timeout(QUIET_OUTAGE, self.executor_log()).await.ok().flatten().unwrap_or_default();
            self.tell(lines.into_iter().map(|line| (Step::Warning, format!("from the executor's log: {line}")))).await;
        }
        self.tell(end.last_word).await;
    }

    async fn executor_log(&self) -> Option<Vec<String>> {
        let (size, _) = self.read("stderr", 0, 0).await.ok()??;
        let (_, tail) = self.read("stderr", size.saturating_sub(LOG_TAIL_BYTES), LOG_TAIL_BYTES).await.ok()??;
        let lines: Vec<_> = String::from_utf8_lossy(&tail).lines().map(str::to_owned).collect();
        Some(lines[lines.len().saturating_sub(LOG_TAIL_LINES)..].to_vec())
    }

    async fn tell(&self, steps: impl IntoIterator<Item = (Step, String)>) {
        for (step, text) in steps {
            _ = self.reports.send(Report::Step { pod: Some(self.pod.clone()), step, text }).await;
        }
    }
}

/// Whether a task that ended so has an agent left to read from.
pub(super) fn has_agent(state: TaskState) -> bool {
    !matches!(state, TaskState::TaskLost | TaskState::TaskGoneByOperator | TaskState::TaskUnreachable)
}

//! Copies one pod's logs and notices into its task's output.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use futures::stream::{self, BoxStream, SelectAll, StreamExt};
use mesolet_contract::output::Entry;
use mesolet_daemon::{crash, page_cache};
use mesolet_kubelet::{ContainerLog, logs};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::segments::{SegmentLimits, Segments};

const RECORDS_PER_WRITE: usize = 64;

/// One run of a container: its name and attempt.
type Run = (String, u32);

struct Follower {
    ended: CancellationToken,
    drained: bool,
}

/// How far an earlier child copied each stream. The key is the run, and whether the stream is stderr. The value is the
/// last timestamp, and how many bytes with that timestamp were copied.
#[derive(Default)]
struct CopyPositions(BTreeMap<(Run, bool), (i64, usize)>);

/// Ends, with the output complete, once both senders are dropped.
pub(super) async fn relay(
    directory: PathBuf,
    limits: SegmentLimits,
    mut container_logs: watch::Receiver<Vec<ContainerLog>>,
    mut events: mpsc::Receiver<Entry>,
) -> io::Result<()> {
    let open = move || {
        let (mut copied, mut complete) = (CopyPositions::default(), false);
        let segments = Segments::open(directory, limits, |entry| {
            complete |= entry == Entry::End;
            copied.record(entry);
        });
        segments.map(|segments| (segments, copied, complete))
    };
    // On a blocking thread, because after a restart `open` reads all of the task's existing output.
    let (mut segments, mut copied, complete) = crash::spawn_blocking(open).await??;
    if complete {
        return Ok(());
    }
    let (mut followers, mut streams, mut closing) = (BTreeMap::new(), SelectAll::new(), false);
    loop {
        update_followers(&container_logs.borrow_and_update(), closing, &mut followers, &mut streams);
        tokio::select! {
            biased;
            Some(event) = events.recv() => segments.append([event]),
            changed = container_logs.changed(), if !closing => closing = changed.is_err(),
            Some((run, records)) = streams.next() => match records {
                Some(records) => segments.append(records.into_iter().filter_map(|record| copied.not_yet_copied(&run, record))),
                None => _ = followers.entry(run).and_modify(|follower| follower.drained = true),
            },
            else => break,
        }
        if let Some(file) = segments.take_unflushed() {
            crash::spawn_blocking(move || page_cache::flush(&file)).await?;
        }
    }
    segments.append([Entry::End]);
    Ok(())
}

/// `None` is the end of the run's log.
type Batches = BoxStream<'static, (Run, Option<Vec<io::Result<logs::Record>>>)>;

/// A log is followed only once the ended logs before it are drained, so that init containers' output comes first.
fn update_followers(
    container_logs: &[ContainerLog],
    closing: bool,
    followers: &mut BTreeMap<Run, Follower>,
    streams: &mut SelectAll<Batches>,
) {
    followers.retain(|(container, attempt), follower| {
        let log = container_logs.iter().find(|log| (&log.container, log.attempt) == (container, *attempt));
        if closing || log.is_none_or(|log| log.ended) {
            follower.ended.cancel();
        }
        log.is_some() || !follower.drained
    });
    for log in container_logs {
        let run = (log.container.clone(), log.attempt);
        let follower = followers.entry(run.clone()).or_insert_with(|| {
            let ended = CancellationToken::new();
            let batches = logs::follow(log.path.clone(), ended.clone()).ready_chunks(RECORDS_PER_WRITE).map(Some);
            streams.push(batches.chain(stream::iter([None])).map(move |batch| (run.clone(), batch)).boxed());
            Follower { ended, drained: false }
        });
        if (closing || log.ended) && !follower.drained {
            return follower.ended.cancel();
        }
    }
}

impl CopyPositions {
    fn record(&mut self, entry: Entry) {
        if let Entry::Output { container, attempt, stderr, time_nanos, bytes } = entry {
            let (time, count) = self.0.entry(((container, attempt), stderr)).or_default();
            (*time, *count) = (time_nanos, bytes.len() + if *time == time_nanos { *count } else { 0 });
        }
    }

    /// The part of the record that is not in the output yet.
    fn not_yet_copied(&mut self, run: &Run, record: io::Result<logs::Record>) -> Option<Entry> {
        let record = record.inspect_err(|error| warn!("cannot read the log of container {}: {error}", run.0));
        let Ok(logs::Record { time, stderr, mut bytes }) = record else { return Some(Entry::Skipped) };
        let time_nanos = time.as_nanosecond().try_into().unwrap_or(i64::MAX);
        let key = (run.clone(), stderr);
        if let Some((last, count)) = self.0.get_mut(&key) {
            match time_nanos.cmp(last) {
                Ordering::Less => return None,
                Ordering::Equal => *count -= bytes.drain(..bytes.len().min(*count)).len(),
                Ordering::Greater => _ = self.0.remove(&key),
            }
        }
        let ((container, attempt), _) = key;
        (!bytes.is_empty()).then_some(Entry::Output { container, attempt, stderr, time_nanos, bytes })
    }
}

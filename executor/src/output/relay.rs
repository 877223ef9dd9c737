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

/// One run of one container.
type Run = (String, u32);

struct Follower {
    ended: CancellationToken,
    drained: bool,
}

/// How far an earlier child copied each run's stdout and stderr (`true`): the last timestamp, and the bytes with it.
#[derive(Default)]
struct Copied(BTreeMap<(Run, bool), (i64, usize)>);

/// Ends, with the output complete, once both senders are dropped.
pub(super) async fn relay(
    directory: PathBuf,
    limits: SegmentLimits,
    mut listed: watch::Receiver<Vec<ContainerLog>>,
    mut events: mpsc::Receiver<Entry>,
) -> io::Result<()> {
    let open = move || {
        let (mut copied, mut complete) = (Copied::default(), false);
        let segments = Segments::open(directory, limits, |entry| {
            complete |= entry == Entry::End;
            copied.record(entry);
        });
        segments.map(|segments| (segments, copied, complete))
    };
    // After a restart it reads all the output that is kept.
    let (mut segments, mut copied, complete) = crash::spawn_blocking(open).await??;
    if complete {
        return Ok(());
    }
    let (mut followers, mut streams, mut closing) = (BTreeMap::new(), SelectAll::new(), false);
    loop {
        update_followers(&listed.borrow_and_update(), closing, &mut followers, &mut streams);
        tokio::select! {
            biased;
            Some(event) = events.recv() => segments.append([event]),
            changed = listed.changed(), if !closing => closing = changed.is_err(),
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

/// A log waits for the finished ones before it, so that an init container's output comes before what follows it.
fn update_followers(
    listed: &[ContainerLog],
    closing: bool,
    followers: &mut BTreeMap<Run, Follower>,
    streams: &mut SelectAll<Batches>,
) {
    followers.retain(|(container, attempt), follower| {
        let log = listed.iter().find(|log| (&log.container, log.attempt) == (container, *attempt));
        if closing || log.is_none_or(|log| log.ended) {
            follower.ended.cancel();
        }
        log.is_some() || !follower.drained
    });
    for log in listed {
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

impl Copied {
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

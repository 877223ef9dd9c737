//! Which pods the kubelet was handling when it crashed, and how much it still does for each.
//!
//! The record is in the node's directory, so it holds for every later process there: a restarted child, a warden, and
//! the next executor.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use mesolet_daemon::{atomic_file, crash};
use mesolet_pod::PodUid;
use serde::{Deserialize, Serialize};

/// Written by the process that crashes.
const LAST_CRASH: &str = "last-crash";
const RECORD: &str = "crashes.json";
const VERSION: u32 = 1;
const MOST_PODS: usize = 1000;
const SINGLE_CRASH_KEPT: SignedDuration = SignedDuration::from_hours(1);
/// After this, what a pod left is tried again.
const KEPT: SignedDuration = SignedDuration::from_hours(24);
/// At this count a pod's handling is `KillOnly`, so its later crashes count towards a crash loop.
const LAST_STEP: usize = 4;

/// What is done for a pod. Each crash that it causes takes it one step further.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CrashResponse {
    /// One crash may be chance.
    Normal,
    /// It fails, and is removed without a look at its spec.
    Quarantine,
    /// Its files stay on the disk.
    LeaveFiles,
    /// Its processes are killed, and its containers stay too.
    KillOnly,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Crashes {
    version: u32,
    pods: BTreeMap<PodUid, History>,
    #[serde(skip)]
    just_blamed: bool,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct History {
    times: Vec<Timestamp>,
    /// Of the last crash.
    cause: String,
}

impl Crashes {
    /// Adds the last process's crash to the record, and has this process's own recorded. The caller holds the lock on
    /// the directory. Pods run without the record, so a failure only warns.
    pub fn open(root_dir: &Path) -> Self {
        let (path, mut crashes) = (root_dir.join(RECORD), Self::read(root_dir));
        let last = crash::watch(&root_dir.join(LAST_CRASH));
        let last = last.inspect_err(|error| tracing::warn!("a crash cannot be traced to its pod: {error}"));
        if let Ok(Some(last)) = last
            && let Ok(uid) = PodUid::new(last.name)
        {
            tracing::error!("the last process crashed with {} while it handled pod {uid}", last.cause);
            crashes.add(uid, last.cause, Timestamp::now());
            let bytes = serde_json::to_vec(&crashes).unwrap_or_default();
            _ = atomic_file::write_unsynced(&path, &bytes, 0o600).inspect_err(|error| tracing::warn!("{error}"));
        }
        crashes
    }

    pub(crate) fn read(root_dir: &Path) -> Self {
        Self::parse(&fs::read(root_dir.join(RECORD)).unwrap_or_default(), Timestamp::now())
    }

    /// Whether [`Self::open`] found a crash that a pod caused, and that setting the pod aside can still put a stop to.
    pub fn just_blamed(&self) -> bool {
        self.just_blamed
    }

    /// Why the pod is set aside, if it is.
    pub fn reason(&self, uid: &PodUid) -> Option<String> {
        let History { times, cause } = self.pods.get(uid).filter(|_| self.response(uid) > CrashResponse::Normal)?;
        Some(format!("mesolet crashed {} times while it handled this pod, at last with {cause}", times.len()))
    }

    /// How long until fewer than `count` crashes lie within the last `window`.
    pub fn time_until_fewer_than(&self, count: usize, window: Duration) -> Duration {
        let times = self.pods.values().flat_map(|history| &history.times);
        let mut ages: Vec<_> = times.map(|time| Timestamp::now().duration_since(*time).unsigned_abs()).collect();
        ages.sort_unstable();
        ages.get(count.saturating_sub(1)).map_or(Duration::ZERO, |age| window.saturating_sub(*age))
    }

    pub(crate) fn response(&self, uid: &PodUid) -> CrashResponse {
        match self.count(uid) {
            0 | 1 => CrashResponse::Normal,
            2 => CrashResponse::Quarantine,
            3 => CrashResponse::LeaveFiles,
            _ => CrashResponse::KillOnly,
        }
    }

    pub(crate) fn count(&self, uid: &PodUid) -> usize {
        self.pods.get(uid).map_or(0, |history| history.times.len())
    }

    fn parse(bytes: &[u8], now: Timestamp) -> Self {
        let stored = serde_json::from_slice::<Self>(bytes).ok().filter(|stored| stored.version == VERSION);
        let mut pods = stored.map(|stored| stored.pods).unwrap_or_default();
        pods.retain(|_, History { times, .. }| {
            let kept = if times.len() == 1 { SINGLE_CRASH_KEPT } else { KEPT };
            times.last().is_some_and(|last| now.duration_since(*last) < kept)
        });
        Self { version: VERSION, pods, just_blamed: false }
    }

    fn add(&mut self, uid: PodUid, cause: String, now: Timestamp) {
        let history = self.pods.entry(uid).or_default();
        self.just_blamed = history.times.len() < LAST_STEP;
        history.times.truncate(LAST_STEP);
        history.times.push(now);
        history.cause = cause;
        let oldest = self.pods.iter().min_by_key(|(_, history)| history.times.last()).map(|(uid, _)| uid.clone());
        if let Some(oldest) = oldest.filter(|_| self.pods.len() > MOST_PODS) {
            self.pods.remove(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn uid(text: &str) -> PodUid {
        PodUid::new(text).unwrap()
    }

    #[test]
    fn each_crash_reduces_what_is_done_for_its_pod_and_the_fifth_counts_towards_a_crash_loop() {
        let mut crashes = Crashes::default();
        let steps = [(); 5].map(|()| {
            crashes.add(uid("bad"), "SIGSEGV".to_owned(), Timestamp::now());
            (crashes.response(&uid("bad")), crashes.just_blamed())
        });
        let expected =
            [CrashResponse::Normal, CrashResponse::Quarantine, CrashResponse::LeaveFiles, CrashResponse::KillOnly];
        assert_eq!((&steps[..4], steps[4].1), (&expected.map(|step| (step, true))[..], false));
        assert_eq!((crashes.response(&uid("good")), crashes.reason(&uid("good"))), (CrashResponse::Normal, None));
        let day = Duration::from_secs(86_400);
        assert!(crashes.time_until_fewer_than(5, day) > day / 2);
        assert_eq!(crashes.time_until_fewer_than(6, day), Duration::ZERO);
    }

    #[test]
    fn version_1_opens_and_a_single_crash_is_forgotten_first() {
        let stored = br#"{"version":1,"pods":{"once":{"times":["2026-01-01T00:00:00Z"],"cause":"a hang"},
            "twice":{"times":["2026-01-01T00:00:00Z","2026-01-01T00:00:01Z"],"cause":"SIGABRT"}}}"#;
        let at = |time: &str| Crashes::parse(stored, time.parse().unwrap());
        let counts = |time| ["once", "twice"].map(|name| at(time).count(&uid(name)));
        let times = ["2026-01-01T00:30:00Z", "2026-01-01T02:00:00Z", "2026-01-03T00:00:00Z"];
        assert_eq!(times.map(counts), [[1, 2], [0, 2], [0, 0]]);
        assert!(at(times[0]).reason(&uid("twice")).unwrap().ends_with("at last with SIGABRT"));
    }
}

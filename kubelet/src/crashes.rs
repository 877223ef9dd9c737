//! Records which pod the kubelet was handling at each crash, so that one pod cannot keep crashing it.
//!
//! The record is in the node's directory, so it applies to every later process that opens the node.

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
const MAX_PODS: usize = 1000;
const SINGLE_CRASH_TTL: SignedDuration = SignedDuration::from_hours(1);
/// After this long a pod's crashes are forgotten, and the kubelet tries again to remove its files and containers.
const TTL: SignedDuration = SignedDuration::from_hours(24);
/// At this count the response is `KillOnly`. There is no further step, so later crashes are not blamed on the pod.
const KILL_ONLY_COUNT: usize = 4;

/// How the kubelet treats a pod. Each crash that the pod causes moves it to the next variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CrashResponse {
    /// A single crash may be a coincidence.
    Normal,
    /// The pod is reported as failed, and is removed without reading its spec.
    Quarantine,
    /// As `Quarantine`, but the pod's files stay on the disk.
    LeaveFiles,
    /// The pod's processes are killed, and its containers stay too.
    KillOnly,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Crashes {
    version: u32,
    pods: BTreeMap<PodUid, CrashHistory>,
    #[serde(skip)]
    last_crash_was_caused_by_pod: bool,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct CrashHistory {
    times: Vec<Timestamp>,
    /// The cause of the last crash, such as a signal's name.
    cause: String,
}

impl Crashes {
    /// Adds the previous process's crash to the record, and arranges for a crash of this process to be recorded. The
    /// caller holds the lock on the directory. Pods can run without the record, so a failure is only logged.
    pub fn open(root_dir: &Path) -> Self {
        let (path, mut crashes) = (root_dir.join(RECORD), Self::read(root_dir));
        let last = crash::start_recording(&root_dir.join(LAST_CRASH));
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

    /// Whether the previous process crashed while it handled a pod, and a stricter response to that pod can still
    /// prevent the next crash.
    pub fn last_crash_was_caused_by_pod(&self) -> bool {
        self.last_crash_was_caused_by_pod
    }

    /// The message for the status of a pod that is quarantined; `None` for any other pod.
    pub fn quarantine_reason(&self, uid: &PodUid) -> Option<String> {
        let CrashHistory { times, cause } =
            self.pods.get(uid).filter(|_| self.response(uid) > CrashResponse::Normal)?;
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
        pods.retain(|_, CrashHistory { times, .. }| {
            let ttl = if times.len() == 1 { SINGLE_CRASH_TTL } else { TTL };
            times.last().is_some_and(|last| now.duration_since(*last) < ttl)
        });
        Self { version: VERSION, pods, last_crash_was_caused_by_pod: false }
    }

    fn add(&mut self, uid: PodUid, cause: String, now: Timestamp) {
        let history = self.pods.entry(uid).or_default();
        self.last_crash_was_caused_by_pod = history.times.len() < KILL_ONLY_COUNT;
        history.times.truncate(KILL_ONLY_COUNT);
        history.times.push(now);
        history.cause = cause;
        let oldest = self.pods.iter().min_by_key(|(_, history)| history.times.last()).map(|(uid, _)| uid.clone());
        if let Some(oldest) = oldest.filter(|_| self.pods.len() > MAX_PODS) {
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
    fn each_crash_makes_the_response_stricter_and_the_fifth_is_not_blamed_on_the_pod() {
        let mut crashes = Crashes::default();
        let steps = [(); 5].map(|()| {
            crashes.add(uid("bad"), "SIGSEGV".to_owned(), Timestamp::now());
            (crashes.response(&uid("bad")), crashes.last_crash_was_caused_by_pod())
        });
        let expected =
            [CrashResponse::Normal, CrashResponse::Quarantine, CrashResponse::LeaveFiles, CrashResponse::KillOnly];
        assert_eq!((&steps[..4], steps[4].1), (&expected.map(|step| (step, true))[..], false));
        assert_eq!(
            (crashes.response(&uid("good")), crashes.quarantine_reason(&uid("good"))),
            (CrashResponse::Normal, None)
        );
    }

    #[test]
    fn the_wait_for_fewer_crashes_ends_when_the_oldest_leaves_the_window() {
        let mut crashes = Crashes::default();
        (0..5).for_each(|_| crashes.add(uid("bad"), "SIGSEGV".to_owned(), Timestamp::now()));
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
        assert!(at(times[0]).quarantine_reason(&uid("twice")).unwrap().ends_with("at last with SIGABRT"));
    }
}

//! A CPU profile of this process, in the format that `go tool pprof` reads.

use std::collections::BTreeMap;
use std::time::Duration;

use prost::Message;

const SAMPLES_PER_SECOND: i32 = 100;
const PERIOD_NANOS: i64 = 1_000_000_000 / SAMPLES_PER_SECOND as i64;
const MAX_LENGTH: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a profile takes from 1 to 600 seconds")]
    Length,
    #[error("another profile is being taken; ask again when it is done")]
    Busy,
    #[error("cannot take a profile: {0}")]
    Failed(Box<dyn std::error::Error + Send + Sync>),
}

/// Dropping the future stops the profiler. Functions have names only if the binary has its symbols.
pub async fn cpu(length: Duration) -> Result<Vec<u8>, Error> {
    if !(Duration::from_secs(1)..=MAX_LENGTH).contains(&length) {
        return Err(Error::Length);
    }
    let failed = |error| match error {
        pprof::Error::Running => Error::Busy,
        other => Error::Failed(other.into()),
    };
    // Unwinding from within these can deadlock.
    let unsafe_to_unwind = ["libc", "libgcc", "pthread", "vdso"];
    let builder = pprof::ProfilerGuardBuilder::default().frequency(SAMPLES_PER_SECOND).blocklist(&unsafe_to_unwind);
    let profiler = builder.build().map_err(failed)?;
    tokio::time::sleep(length).await;
    let encoded = tokio::task::spawn_blocking(move || {
        let report = profiler.report().build().map_err(failed)?;
        let names = |frames: &pprof::Frames| frames.frames.iter().flatten().map(pprof::Symbol::name).collect();
        Ok(profile(report.data.iter().map(|(frames, count)| (names(frames), *count as i64)), length).encode_to_vec())
    });
    encoded.await.map_err(|crash| Error::Failed(crash.into()))?
}

/// Builds the message from stacks (innermost function first) and their sample counts.
fn profile(stacks: impl Iterator<Item = (Vec<String>, i64)>, length: Duration) -> Profile {
    let [samples, cpu] = [(1, 2), (3, 4)].map(|(kind, unit)| ValueType { kind, unit });
    let mut profile = Profile {
        strings: ["", "samples", "count", "cpu", "nanoseconds"].map(str::to_owned).into(),
        sample_types: vec![samples, cpu],
        period_type: Some(cpu),
        period: PERIOD_NANOS,
        duration_nanos: length.as_nanos() as i64,
        ..Profile::default()
    };
    // A function has one location, and the ID of both is the index of its name in the string table.
    let mut ids = BTreeMap::new();
    for (stack, count) in stacks {
        let id = |name: String| {
            *ids.entry(name).or_insert_with_key(|name: &String| {
                let id = profile.strings.len() as u64;
                profile.strings.push(name.clone());
                profile.functions.push(Function { id, name: id });
                profile.locations.push(Location { id, lines: vec![Line { function: id }] });
                id
            })
        };
        let locations = stack.into_iter().map(id).collect();
        profile.samples.push(Sample { locations, values: vec![count, count * PERIOD_NANOS] });
    }
    profile
}

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "10")]
    duration_nanos: i64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(int64, tag = "12")]
    period: i64,
}

#[derive(Clone, Copy, Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    kind: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    #[inline(never)]
    fn spin_until(stop: &AtomicBool) {
        while !stop.load(Ordering::Relaxed) {}
    }

    #[tokio::test]
    async fn a_length_of_zero_is_refused() {
        assert!(matches!(cpu(Duration::ZERO).await, Err(Error::Length)));
    }

    #[tokio::test]
    async fn a_profile_names_the_busy_function_and_only_one_is_taken_at_a_time() {
        let stop = Arc::new(AtomicBool::new(false));
        let spinner = std::thread::spawn({
            let stop = stop.clone();
            move || spin_until(&stop)
        });
        let second = Duration::from_secs(1);
        let (first, other) = tokio::join!(biased; cpu(second), cpu(second));
        stop.store(true, Ordering::Relaxed);
        spinner.join().unwrap();
        assert!(matches!(other, Err(Error::Busy)));
        let profile = Profile::decode(&first.unwrap()[..]).unwrap();
        let mut locations = profile.samples.iter().flat_map(|sample| &sample.locations);
        assert!(locations.any(|id| profile.strings[*id as usize].contains("spin_until")), "{:?}", profile.strings);
    }
}

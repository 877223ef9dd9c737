use std::fmt::Debug;
use std::time::{Duration, Instant};
use std::{env, thread};

/// Only a failing test waits this long, so it allows for a very busy machine.
pub(crate) fn patience() -> Duration {
    let seconds = env::var("MESOLET_TEST_PATIENCE").map_or(Ok(90), |seconds| seconds.parse());
    Duration::from_secs(seconds.expect("MESOLET_TEST_PATIENCE is a number of seconds"))
}

/// What a condition may return. An `Err` says what is still wrong, and the last one is shown on a timeout.
pub trait Outcome {
    type Value;
    fn into_result(self) -> Result<Self::Value, String>;
}

impl Outcome for bool {
    type Value = ();
    fn into_result(self) -> Result<(), String> {
        self.then_some(()).into_result()
    }
}

impl<T> Outcome for Option<T> {
    type Value = T;
    fn into_result(self) -> Result<T, String> {
        self.ok_or_else(String::new)
    }
}

impl<T, E: Debug> Outcome for Result<T, E> {
    type Value = T;
    fn into_result(self) -> Result<T, String> {
        self.map_err(|error| format!("; last: {error:#?}"))
    }
}

/// Polls until the condition holds, and returns what it found.
#[track_caller]
pub fn wait_for<O: Outcome>(what: &str, mut condition: impl FnMut() -> O) -> O::Value {
    let start = Instant::now();
    loop {
        match condition().into_result() {
            Ok(value) => return value,
            Err(last) => assert!(start.elapsed() < patience(), "timed out waiting for {what}{last}"),
        }
        thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}

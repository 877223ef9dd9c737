use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

/// Only a failing test waits this long, so it allows for a very busy machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(90);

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
            Err(last) => assert!(start.elapsed() < PATIENCE, "timed out waiting for {what}{last}"),
        }
        thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}

//! Polling for a condition.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

use crate::settings::wait_timeout;

/// What a condition may return. An `Err` says what is still wrong, and the last one is shown on a timeout.
pub trait WaitResult {
    type Value;
    fn into_result(self) -> Result<Self::Value, String>;
}

impl WaitResult for bool {
    type Value = ();
    fn into_result(self) -> Result<(), String> {
        self.then_some(()).into_result()
    }
}

impl<T> WaitResult for Option<T> {
    type Value = T;
    fn into_result(self) -> Result<T, String> {
        self.ok_or_else(String::new)
    }
}

impl<T, E: Debug> WaitResult for Result<T, E> {
    type Value = T;
    fn into_result(self) -> Result<T, String> {
        self.map_err(|error| format!("; last: {error:#?}"))
    }
}

/// Polls until the condition holds, and returns what it found.
#[track_caller]
pub fn wait_for<O: WaitResult>(what: &str, mut condition: impl FnMut() -> O) -> O::Value {
    let start = Instant::now();
    loop {
        let attempt = Instant::now();
        match condition().into_result() {
            Ok(value) => return value,
            Err(last) => assert!(start.elapsed() < wait_timeout(), "timed out waiting for {what}{last}"),
        }
        let pause = (start.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(200));
        // A costly condition, such as one that starts a program, must leave the CPU to what it is waiting for.
        thread::sleep(pause.max(2 * attempt.elapsed()).min(Duration::from_millis(600)));
    }
}

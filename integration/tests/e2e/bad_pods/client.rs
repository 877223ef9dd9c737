//! A client that requests the serving pod's page many times a second, and counts failures.

use std::net::IpAddr;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use mesolet_integration::{http, wait_for};

const PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Client {
    /// Dropping it ends the thread.
    running: Sender<()>,
    answers: JoinHandle<Vec<Result<String, String>>>,
}

impl Client {
    /// Returns once the pod answers.
    pub(super) fn start(ip: IpAddr) -> Self {
        let request =
            move || http::get(&format!("{ip}:8080"), "/").map(|reply| reply.text()).map_err(|it| it.to_string());
        wait_for("the serving pod to answer", request);
        let (running, ended) = mpsc::channel();
        let answers = thread::spawn(move || {
            let mut answers = Vec::new();
            while ended.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
                answers.push(request());
            }
            answers
        });
        Self { running, answers }
    }

    #[track_caller]
    pub(super) fn assert_nothing_was_dropped(self) {
        drop(self.running);
        let answers = self.answers.join().unwrap();
        let dropped = Vec::from_iter(answers.iter().filter(|answer| answer.as_deref() != Ok("served\n")));
        assert!(!answers.is_empty() && dropped.is_empty(), "of {} requests, these failed: {dropped:?}", answers.len());
        println!("the serving pod answered all of {} requests", answers.len());
    }
}

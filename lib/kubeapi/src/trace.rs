//! The stages of one pod's start, for a pod whose annotation asks. The scheduler and the kubelet each record theirs as
//! an event.

use std::time::Instant;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

/// With the value `true`.
const ANNOTATION: &str = "k8s.mesosphere.io/trace-start";
pub const REASON: &str = "StartTrace";

/// A pod may be launched, or a container started, any number of times.
const MOST_STAGES: usize = 20;

#[derive(Debug)]
pub struct Trace {
    began: (Timestamp, Instant),
    stages: Vec<String>,
}

impl Trace {
    /// It begins now.
    pub fn of(pod: &Pod) -> Option<Self> {
        let wanted = pod.metadata.annotations.as_ref()?.get(ANNOTATION)? == "true";
        wanted.then(|| Self { began: (Timestamp::now(), Instant::now()), stages: Vec::new() })
    }

    /// The stage has just ended.
    pub fn mark(&mut self, stage: &str) {
        self.stages.truncate(MOST_STAGES - 1);
        self.stages.push(format!("{stage} +{:.1} ms", self.began.1.elapsed().as_secs_f64() * 1000.0));
    }

    /// The event's message. Stages overlap, so each counts from the beginning.
    pub fn end(mut self, last_stage: &str) -> String {
        self.mark(last_stage);
        format!("seen at {:.6}: {}", self.began.0, self.stages.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn trace(value: &str) -> Option<Trace> {
        Trace::of(&serde_json::from_value(json!({"metadata": {"annotations": {ANNOTATION: value}}})).unwrap())
    }

    #[test]
    fn only_a_pod_that_asks_is_traced_and_a_long_trace_keeps_its_beginning_and_end() {
        assert!(trace("false").is_none() && Trace::of(&Pod::default()).is_none());
        let mut trace = trace("true").unwrap();
        (0..100).for_each(|number| trace.mark(&format!("stage{number}")));
        let message = trace.end("ready");
        let stages = message.split_once("Z: ").unwrap().1.split(", ");
        let names = Vec::from_iter(stages.map(|stage| stage.split_once(" +").unwrap().0));
        assert_eq!((names.len(), names[0], names[MOST_STAGES - 1]), (MOST_STAGES, "stage0", "ready"));
    }
}

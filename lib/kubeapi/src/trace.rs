//! Times the stages of a pod's start, if an annotation asks for that. The scheduler and the kubelet each record their
//! own stages as an event.

use std::time::Instant;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

pub const REASON: &str = "StartTrace";

/// A pod may be launched, or a container started, any number of times.
const MAX_STAGES: usize = 20;

#[derive(Debug)]
pub struct Trace {
    began: (Timestamp, Instant),
    stages: Vec<String>,
}

impl Trace {
    /// Starts a trace now, if the pod has this annotation with the value `true`.
    pub fn if_annotated(pod: &Pod, annotation: &str) -> Option<Self> {
        let wanted = pod.metadata.annotations.as_ref()?.get(annotation)? == "true";
        wanted.then(|| Self { began: (Timestamp::now(), Instant::now()), stages: Vec::new() })
    }

    /// Records that the stage has just ended.
    pub fn mark(&mut self, stage: &str) {
        self.stages.truncate(MAX_STAGES - 1);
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
        let pod = serde_json::from_value(json!({"metadata": {"annotations": {"trace": value}}})).unwrap();
        Trace::if_annotated(&pod, "trace")
    }

    #[test]
    fn only_an_annotated_pod_is_traced() {
        assert!(trace("false").is_none() && Trace::if_annotated(&Pod::default(), "trace").is_none());
    }

    #[test]
    fn a_long_trace_keeps_its_beginning_and_end() {
        let mut trace = trace("true").unwrap();
        (0..100).for_each(|number| trace.mark(&format!("stage{number}")));
        let message = trace.end("ready");
        let stages = message.split_once("Z: ").unwrap().1.split(", ");
        let names = Vec::from_iter(stages.map(|stage| stage.split_once(" +").unwrap().0));
        assert_eq!((names.len(), names[0], names[MAX_STAGES - 1]), (MAX_STAGES, "stage0", "ready"));
    }
}

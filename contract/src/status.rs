//! Converts a pod's status to a Mesos `TaskStatus`, and reads it back.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Pod, PodStatus};
use mesolet_proto::v1::network_info::{IpAddress, Protocol};
use mesolet_proto::v1::task_status::Source;
use mesolet_proto::v1::{self, ContainerStatus, NetworkInfo, TaskState, TaskStatus};

use crate::{Phase, Redactor, StatusSummary, versioned};

/// Marks each status of a pod that has reached the kubelet. It is a label because the master keeps the labels of past
/// statuses, but not their data.
const STARTED_LABEL: &str = "k8s.mesosphere.io/pod-started";

/// The contents of one task status update.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StatusUpdate {
    pub state: TaskState,
    /// The pod's IP, while it runs.
    pub ip: Option<IpAddr>,
    /// The pod's readiness, while it runs.
    pub healthy: Option<bool>,
    pub message: String,
    /// Absent before the kubelet has seen the pod, and in a status that Mesos itself made.
    pub summary: Option<StatusSummary>,
}

impl StatusUpdate {
    pub fn new(state: TaskState, message: impl Into<String>) -> Self {
        Self { state, ip: None, healthy: None, message: message.into(), summary: None }
    }

    /// The state follows the phase. The executor decides when a terminal state may be sent.
    pub fn of_pod(pod: &Pod, status: &PodStatus, redactor: &Redactor) -> Self {
        let summary = StatusSummary::of(pod, status, redactor);
        let state = match summary.phase {
            Phase::Pending | Phase::Unknown => TaskState::TaskStarting,
            Phase::Running => TaskState::TaskRunning,
            Phase::Succeeded => TaskState::TaskFinished,
            Phase::Failed => TaskState::TaskFailed,
        };
        let running = state == TaskState::TaskRunning;
        let ready = status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True");
        Self {
            state,
            ip: status.pod_ip.as_deref().filter(|_| running).and_then(|ip| ip.parse().ok()),
            healthy: running.then_some(ready),
            message: summary.describe(),
            summary: Some(summary),
        }
    }

    /// The sender adds the UUID, the time and the executor's ID.
    pub fn to_status(&self, task_id: v1::TaskId) -> TaskStatus {
        let network = |ip: IpAddr| {
            let protocol = if ip.is_ipv4() { Protocol::IPv4 } else { Protocol::IPv6 };
            let address = IpAddress { protocol: Some(protocol.into()), ip_address: Some(ip.to_string()) };
            let network_infos = vec![NetworkInfo { ip_addresses: vec![address], ..NetworkInfo::default() }];
            ContainerStatus { network_infos, ..ContainerStatus::default() }
        };
        TaskStatus {
            task_id,
            state: self.state.into(),
            source: Some(Source::Executor.into()),
            message: Some(self.message.clone()).filter(|message| !message.is_empty()),
            healthy: self.healthy,
            container_status: self.ip.map(network),
            data: self.summary.as_ref().map(versioned::encode),
            labels: self.summary.as_ref().map(|_| [(STARTED_LABEL, "true")].into_iter().collect()),
            ..TaskStatus::default()
        }
    }

    /// Whether a task, as the master remembers it, got so far that its pod's containers may have run.
    pub fn may_have_run(task: &v1::Task) -> bool {
        let implies_start = |state| matches!(state, TaskState::TaskRunning | TaskState::TaskFinished);
        let is_labelled = |status: &TaskStatus| status.labels.iter().any(|it| it.get(STARTED_LABEL).is_some());
        implies_start(task.state()) || task.statuses.iter().any(|it| implies_start(it.state()) || is_labelled(it))
    }

    /// A summary that cannot be read is left out: the state alone must still be acted on.
    pub fn from_status(status: &TaskStatus) -> Self {
        let state = status.state();
        let networks = status.container_status.iter().flat_map(|container| &container.network_infos);
        let mut addresses = networks.flat_map(|network| &network.ip_addresses);
        // The agent puts its own address into a status that has none.
        let has_own_ip = state == TaskState::TaskRunning;
        Self {
            state,
            ip: addresses.find_map(|address| address.ip_address().parse().ok()).filter(|_| has_own_ip),
            healthy: status.healthy,
            message: status.message().to_owned(),
            summary: status.data.as_deref().and_then(|data| versioned::decode("the status", data).ok()),
        }
    }
}

#[cfg(test)]
mod tests {
    use mesolet_pod::ReferencedObjects;
    use serde_json::{Value, from_value, json};

    use super::*;

    fn progress(phase: &str, sidecar: Value, main: Value) -> StatusUpdate {
        let init = json!([{"name": "side", "restartPolicy": "Always"}]);
        let pod = json!({"metadata": {}, "spec": {"initContainers": init, "containers": [{"name": "main"}]}});
        let container = |name, state| json!([{"name": name, "ready": true, "restartCount": 2, "state": state}]);
        let status = json!({
            "phase": phase, "podIP": "10.1.2.3", "conditions": [{"type": "Ready", "status": "True"}],
            "initContainerStatuses": container("side", sidecar), "containerStatuses": container("main", main),
        });
        let secret = from_value(json!({"metadata": {}, "data": {"password": "aHVudGVyMgo="}})).unwrap();
        let mut redactor = Redactor::default();
        redactor.add_secrets(&ReferencedObjects { secrets: vec![secret], ..ReferencedObjects::default() });
        StatusUpdate::of_pod(&from_value(pod).unwrap(), &from_value(status).unwrap(), &redactor)
    }

    fn exited(code: i32, reason: &str, message: &str) -> Value {
        json!({"terminated": {"exitCode": code, "reason": reason, "message": message}})
    }

    #[test]
    fn a_running_pod_has_its_address_and_readiness_and_reads_back() {
        let sent = progress("Running", json!({"running": {}}), json!({"running": {}}));
        assert_eq!(
            (sent.state, sent.ip, sent.healthy),
            (TaskState::TaskRunning, Some([10, 1, 2, 3].into()), Some(true))
        );
        assert_eq!(StatusUpdate::from_status(&sent.to_status("t".into())), sent);
    }

    #[test]
    fn a_failure_names_the_code_and_reason_but_no_sidecar_and_no_termination_message() {
        let sent = progress("Failed", exited(143, "Error", ""), exited(137, "OOMKilled", "private words"));
        assert_eq!(sent.message, "container main exited with code 137 (OOMKilled)");
        let status = sent.to_status("t".into());
        assert_eq!(status.state(), TaskState::TaskFailed);
        assert!(!String::from_utf8_lossy(status.data()).contains("private"));
    }

    #[test]
    fn a_start_error_is_told_without_the_secret_that_it_quotes() {
        let sent =
            progress("Failed", exited(0, "Completed", ""), exited(128, "StartError", r#"exec: "hunter2": not found"#));
        assert_eq!(sent.message, r#"container main exited with code 128 (StartError): exec: "[secret]": not found"#);
    }

    #[test]
    fn version_1_of_the_summary_reads_and_is_what_is_written() {
        let stored = concat!(
            r#"{"version":1,"phase":"Failed","reason":"Evicted","message":"low disk","containers":["#,
            r#"{"name":"a","role":"init","id":"docker://1","restarts":0,"ready":false,"state":{"exited":{"code":7,"reason":"Error"}}},"#,
            r#"{"name":"b","role":"sidecar","restarts":1,"ready":true,"state":"running","last_exit":{"code":1,"reason":"Error"}},"#,
            r#"{"name":"c","role":"main","restarts":0,"ready":false,"state":{"waiting":{"reason":"ErrImagePull","message":"no"}}}],"#,
            r#""machine":{"capacity":{"cpus":1500,"memory":9},"allocatable":{"cpus":1400,"memory":8},"allocated":{"cpus":200,"memory":2}}}"#,
        );
        let read = StatusUpdate::from_status(&TaskStatus { data: Some(stored.into()), ..TaskStatus::default() });
        assert_eq!(read.summary.as_ref().unwrap().first_failure().unwrap().1, 7);
        assert_eq!(read.to_status("t".into()).data(), stored.as_bytes());
    }
}

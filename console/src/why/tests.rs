use serde_json::{Value, from_value, json};

use super::*;

const NOW: &str = "2026-01-01T00:30:00Z";

fn event(reason: &str, message: &str, time: &str) -> TimelineEntry {
    let event = json!({
        "metadata": {}, "involvedObject": {"fieldPath": "spec.containers{c}"}, "source": {"component": "kubelet"},
        "type": "Warning", "reason": reason, "message": message, "firstTimestamp": time,
    });
    timeline_entry(from_value(event).unwrap()).unwrap()
}

fn pod(spec: Value, status: Value) -> Pod {
    from_value(json!({"metadata": {"namespace": "n", "name": "p"}, "spec": spec, "status": status})).unwrap()
}

fn blank(pod: &Pod) -> WhyReport {
    WhyReport {
        version: VERSION,
        pod: report_from_spec(&pod.full_name(), None, pod, None),
        timeline: vec![],
        notes: vec![],
    }
}

/// Diagnoses a running pod with one container, which has every kind of probe.
fn diagnose(mut container: Value, events: Option<Vec<TimelineEntry>>) -> Diagnosis {
    container["name"] = json!("c");
    let ready = json!({"type": "Ready", "status": if container["ready"] == true { "True" } else { "False" }});
    let probe = json!({"httpGet": {"path": "/health?token=hunter2", "port": 80}});
    let spec = json!({"nodeName": "a", "containers": [{"name": "c", "livenessProbe": probe, "readinessProbe": probe}]});
    let pod = pod(spec, json!({"phase": "Running", "conditions": [ready], "containerStatuses": [container]}));
    let mut why = blank(&pod);
    add_api_server_data(&mut why, Some(&pod), events, true, NOW.parse().unwrap());
    why.pod.diagnosis
}

fn restarted(code: i32, reason: &str, finished: &str) -> Value {
    let last = json!({"terminated": {"exitCode": code, "reason": reason, "finishedAt": finished}});
    json!({"restartCount": 3, "ready": true, "state": {"running": {}}, "lastState": last})
}

#[test]
fn a_container_counts_as_failing_between_crashes_until_it_has_stayed_up() {
    assert_eq!(diagnose(restarted(1, "Error", NOW), None).cause, "crash-loop");
    assert_eq!(diagnose(restarted(137, "OOMKilled", NOW), None).cause, "out-of-memory");
    assert_eq!(diagnose(restarted(137, "OOMKilled", "2026-01-01T00:20:00Z"), None).state, PodHealth::Running);
}

#[test]
fn a_kill_is_attributed_to_a_probe_by_a_recent_event_and_only_guessed_without_events() {
    let (killed, message) = (|| restarted(137, "Error", NOW), "Container c failed liveness probe, will be restarted");
    let events = vec![event("Killing", message, NOW), event("Unhealthy", "Liveness probe failed: status 500", NOW)];
    let diagnosis = diagnose(killed(), Some(events));
    assert_eq!(diagnosis.message, "container c is killed by its liveness probe (restarts: 3): status 500");
    assert!(diagnosis.fixes[0].contains("(GET /health on port 80)"), "{diagnosis:?}");
    assert_eq!(diagnose(killed(), Some(vec![event("Killing", message, "2026-01-01T00:00:00Z")])).cause, "crash-loop");
    assert!(diagnose(killed(), None).message.contains("most likely by its liveness probe"));
}

#[test]
fn a_probe_that_has_not_failed_yet_is_not_blamed() {
    let warming = || json!({"restartCount": 0, "ready": false, "state": {"running": {}}});
    assert_eq!(diagnose(warming(), Some(vec![])).cause, "starting");
    assert_eq!(
        diagnose(warming(), Some(vec![event("Unhealthy", "Readiness probe failed: no", NOW)])).cause,
        "probe-failing"
    );
}

#[test]
fn a_pod_that_the_scheduler_does_not_have_is_explained_by_its_spec() {
    for (spec, scheduler_name, cause) in [
        (json!({"schedulingGates": [{"name": "g"}]}), Some("s"), "gated"),
        (json!({"schedulerName": "other"}), Some("s"), "other-scheduler"),
        (json!({"nodeName": "absent"}), Some("s"), "selector"),
        (json!({"schedulerName": "s"}), Some("s"), "waiting"),
        (json!({"schedulerName": "s"}), None, "no-scheduler"),
    ] {
        let pod = pod(spec, json!({}));
        assert_eq!(report_from_spec(&pod.full_name(), None, &pod, scheduler_name).diagnosis.cause, cause);
    }
}

#[test]
fn events_are_ordered_within_a_second_by_the_time_in_their_names() {
    let at = |milliseconds: i64| Timestamp::from_millisecond(1_767_227_400_000 + milliseconds).unwrap();
    let name = format!("p.{:x}", at(700).as_nanosecond());
    let started = json!({
        "metadata": {"name": name}, "involvedObject": {}, "reason": "Started",
        "firstTimestamp": NOW, "lastTimestamp": NOW,
    });
    let mut why = blank(&Pod::default());
    why.timeline = [(200, "Launched"), (900, "Ready")]
        .map(|(time, reason)| TimelineEntry::new(at(time), EntrySource::Task, false, reason, ""))
        .into();
    add_api_server_data(
        &mut why,
        None,
        Some(Vec::from_iter(timeline_entry(from_value(started).unwrap()))),
        true,
        at(1000),
    );
    assert_eq!(Vec::from_iter(why.timeline.iter().map(|it| &it.reason)), ["Launched", "Started", "Ready"]);
}

#[test]
fn a_failed_pod_points_to_its_logs_only_while_its_node_has_them() {
    let container = json!({"name": "c", "state": {"terminated": {"exitCode": 7, "reason": "Error"}}});
    let spec = json!({"nodeName": "a", "restartPolicy": "Never", "containers": [{"name": "c"}]});
    let pod = pod(spec, json!({"phase": "Failed", "containerStatuses": [container]}));
    for (has_logs, advice) in [(true, "kubectl logs"), (false, "a no longer has its logs")] {
        let mut why = blank(&pod);
        add_api_server_data(&mut why, Some(&pod), None, has_logs, NOW.parse().unwrap());
        assert!(why.pod.diagnosis.fixes[0].contains(advice), "{:?}", why.pod.diagnosis);
    }
}

/// Diagnoses a pod on the node `a`, of the RuntimeClass `gvisor`.
fn diagnose_status(status: Value, events: Events) -> Diagnosis {
    let pod = pod(json!({"nodeName": "a", "runtimeClassName": "gvisor", "containers": [{"name": "c"}]}), status);
    let mut why = blank(&pod);
    add_api_server_data(&mut why, Some(&pod), events, true, NOW.parse().unwrap());
    why.pod.diagnosis
}

fn without_sandbox(since: &str) -> Value {
    let condition = json!({"type": "PodReadyToStartContainers", "status": "False", "lastTransitionTime": since});
    let container = json!({"name": "c", "state": {"waiting": {"reason": "ContainerCreating"}}});
    json!({"phase": "Pending", "conditions": [condition], "containerStatuses": [container]})
}

#[test]
fn an_unfinished_resize_is_explained_and_has_a_fix() {
    let below_usage = "attempting to set container \"c\" memory limit (1) below current usage (2)";
    for (kind, reason, message, verb, fix) in [
        ("PodResizePending", "Deferred", "no offer", "is waiting for room", "Wait for tasks on a"),
        ("PodResizePending", "Infeasible", "too much", "cannot be done on this node", "Resize it back"),
        ("PodResizeInProgress", "Error", below_usage, "has failed so far", "Make it use less memory"),
        ("PodResizeInProgress", "Error", "no runtime", "has failed so far", "Correct what is named"),
    ] {
        let resize = json!({"type": kind, "status": "True", "reason": reason, "message": message});
        let container = json!({"name": "c", "ready": true, "state": {"running": {}}});
        let conditions = json!([{"type": "Ready", "status": "True"}, resize]);
        let status = json!({"phase": "Running", "conditions": conditions, "containerStatuses": [container]});
        let diagnosis = diagnose_status(status, None);
        assert_eq!(diagnosis.message, format!("it runs on a, and is ready; its resize {verb} ({reason}): {message}"));
        assert!(diagnosis.fixes[0].starts_with(fix), "{diagnosis:?}");
    }
}

#[test]
fn a_pod_with_no_sandbox_for_over_a_minute_is_failing_even_without_its_events() {
    assert_eq!(diagnose_status(without_sandbox("2026-01-01T00:29:30Z"), None).state, PodHealth::Starting);
    let overdue = diagnose_status(without_sandbox("2026-01-01T00:28:00Z"), None);
    assert_eq!((overdue.state, &*overdue.cause), (PodHealth::Failing, "sandbox"));
    assert!(overdue.fixes[0].contains("mesolet why n/p"), "{overdue:?}");
}

#[test]
fn the_fix_for_what_the_runtime_lacks_names_the_field_or_the_class() {
    for (message, fix) in [
        ("Unknown runtime specified runsc", "handler of the RuntimeClass gvisor"),
        ("failed to get sandbox runtime: no runtime for \"runsc\" is configured", "handler of the RuntimeClass gvisor"),
        ("runtimeclass.node.k8s.io \"gvisor\" not found", "Create the RuntimeClass gvisor"),
        ("can't set `spec.hostUsers: false`, runtime does not support user namespaces", "Remove hostUsers: false"),
        ("no network plugin", "mesolet doctor"),
    ] {
        let failure = TimelineEntry { container: None, ..event("FailedCreatePodSandBox", message, NOW) };
        let diagnosis = diagnose_status(without_sandbox(NOW), Some(vec![failure]));
        assert!(diagnosis.fixes[0].contains(fix), "{diagnosis:?}");
    }
    let message = "volume \"v\" requested recursive read-only mode, but it is not supported by the runtime";
    let waiting = json!({"state": {"waiting": {"reason": "CreateContainerConfigError", "message": message}}});
    assert!(diagnose(waiting, None).fixes[0].contains("IfPossible"));
}

#[test]
fn a_rejected_pod_gets_the_fix_for_its_reason() {
    for (reason, message, fix) in [
        ("SupplementalGroupsPolicyNotSupported", "SupplementalGroupsPolicy=Strict is not supported", "containerd 2"),
        ("NodePorts", "host port 81/tcp is taken by another program", "Stop what holds the port on a"),
        ("NodePorts", "it needs host port 5050, which is reserved for the Mesos master", "through a Service"),
    ] {
        let status = json!({"phase": "Failed", "reason": reason, "message": message});
        let fixes = diagnose_status(status, None).fixes.join(" ");
        assert!(fixes.contains(fix) && !fixes.contains("nodeName"), "{fixes}");
    }
}

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use mesolet_pod::PodExt;
use mesolet_proto::resources::{CPUS, MEM, Scalar};
use serde_json::{Value, from_value, json};

use super::inquiry::{entry, join, unscheduled};
use super::placement::{self, Market};
use crate::operator::{Diagnosis, Entry, Source, State, VERSION, Why};
use crate::place::{Miss, explain};

const NOW: &str = "2026-01-01T00:30:00Z";

fn pending(misses: &[Miss], has_room: Option<bool>) -> Diagnosis {
    let market = Market { role: "web", subscribed: true, has_room, offered_to_others: false };
    placement::diagnose(Some(&explain(misses.iter().cloned(), true)), market)
}

fn too_small(has: u64, narrowed: bool) -> Miss {
    let (need, has) = (Scalar::from_whole(4096), Scalar::from_whole(has));
    Miss::TooSmall { resource: MEM.to_owned(), need, executor: Some(Scalar::from_whole(128)), has, narrowed }
}

#[test]
fn the_agents_that_come_nearest_give_the_cause_however_few_they_are() {
    let label = Miss::Label("gpu=true".to_owned());
    let short = Miss::Short { resource: CPUS.to_owned(), need: Scalar::from_whole(2), offered: Scalar::from_whole(1) };
    let said = pending(&[label.clone(), label.clone(), short], None);
    assert_eq!(said.cause, "cluster-full");
    assert!(said.fixes.last().unwrap().contains("gpu=true"), "{said:?}");
    let said = pending(&[label.clone(), label, too_small(4100, false)], None);
    assert_eq!((&*said.cause, &*said.fixes[0]), ("too-large", "Lower resources.requests.memory to at most 3972Mi."));
}

#[test]
fn a_full_cluster_is_told_from_a_role_that_gets_nothing() {
    assert_eq!(pending(&[Miss::NotOffered], Some(false)).cause, "cluster-full");
    assert_eq!(pending(&[Miss::NotOffered], Some(true)).cause, "no-offers");
    assert_eq!(pending(&[too_small(0, true)], Some(true)).cause, "no-offers");
    assert_eq!(pending(&[], None).cause, "no-agents");
}

fn event(reason: &str, message: &str, time: &str) -> Entry {
    let event = json!({
        "metadata": {}, "involvedObject": {"fieldPath": "spec.containers{c}"}, "source": {"component": "kubelet"},
        "type": "Warning", "reason": reason, "message": message, "firstTimestamp": time,
    });
    entry(from_value(event).unwrap()).unwrap()
}

fn pod(spec: Value, status: Value) -> Pod {
    from_value(json!({"metadata": {"namespace": "n", "name": "p"}, "spec": spec, "status": status})).unwrap()
}

fn blank(pod: &Pod) -> Why {
    Why { version: VERSION, pod: unscheduled(&pod.full_name(), None, pod, None), timeline: vec![], notes: vec![] }
}

/// Of a running pod with one container, which has every kind of probe.
fn diagnose(mut container: Value, events: Option<Vec<Entry>>) -> Diagnosis {
    container["name"] = json!("c");
    let ready = json!({"type": "Ready", "status": if container["ready"] == true { "True" } else { "False" }});
    let probe = json!({"httpGet": {"path": "/health?token=hunter2", "port": 80}});
    let spec = json!({"nodeName": "a", "containers": [{"name": "c", "livenessProbe": probe, "readinessProbe": probe}]});
    let pod = pod(spec, json!({"phase": "Running", "conditions": [ready], "containerStatuses": [container]}));
    let mut why = blank(&pod);
    join(&mut why, Some(&pod), events, true, NOW.parse().unwrap());
    why.pod.diagnosis
}

fn restarted(code: i32, reason: &str, finished: &str) -> Value {
    let last = json!({"terminated": {"exitCode": code, "reason": reason, "finishedAt": finished}});
    json!({"restartCount": 3, "ready": true, "state": {"running": {}}, "lastState": last})
}

#[test]
fn a_container_is_failing_between_two_crashes_and_well_once_it_has_stayed_up() {
    assert_eq!(diagnose(restarted(1, "Error", NOW), None).cause, "crash-loop");
    assert_eq!(diagnose(restarted(137, "OOMKilled", NOW), None).cause, "out-of-memory");
    assert_eq!(diagnose(restarted(137, "OOMKilled", "2026-01-01T00:20:00Z"), None).state, State::Running);
}

#[test]
fn a_kill_is_laid_to_a_probe_by_a_recent_event_and_only_guessed_without_any() {
    let (killed, words) = (|| restarted(137, "Error", NOW), "Container c failed liveness probe, will be restarted");
    let events = vec![event("Killing", words, NOW), event("Unhealthy", "Liveness probe failed: status 500", NOW)];
    let said = diagnose(killed(), Some(events));
    assert_eq!(said.message, "container c is killed by its liveness probe (restarts: 3): status 500");
    assert!(said.fixes[0].contains("(GET /health on port 80)"), "{said:?}");
    assert_eq!(diagnose(killed(), Some(vec![event("Killing", words, "2026-01-01T00:00:00Z")])).cause, "crash-loop");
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
    for (spec, placer, cause) in [
        (json!({"schedulingGates": [{"name": "g"}]}), Some("s"), "gated"),
        (json!({"schedulerName": "other"}), Some("s"), "other-scheduler"),
        (json!({"nodeName": "absent"}), Some("s"), "selector"),
        (json!({"schedulerName": "s"}), Some("s"), "waiting"),
        (json!({"schedulerName": "s"}), None, "no-scheduler"),
    ] {
        let pod = pod(spec, json!({}));
        assert_eq!(unscheduled(&pod.full_name(), None, &pod, placer).diagnosis.cause, cause);
    }
}

#[test]
fn an_event_falls_in_its_place_within_a_second() {
    let at = |milliseconds: i64| Timestamp::from_millisecond(1_767_227_400_000 + milliseconds).unwrap();
    let name = format!("p.{:x}", at(700).as_nanosecond());
    let started = json!({
        "metadata": {"name": name}, "involvedObject": {}, "reason": "Started",
        "firstTimestamp": NOW, "lastTimestamp": NOW,
    });
    let mut why = blank(&Pod::default());
    why.timeline = [(200, "Launched"), (900, "Ready")]
        .map(|(time, reason)| Entry::new(at(time), Source::Task, false, reason, ""))
        .into();
    join(&mut why, None, Some(Vec::from_iter(entry(from_value(started).unwrap()))), true, at(1000));
    assert_eq!(Vec::from_iter(why.timeline.iter().map(|it| &it.reason)), ["Launched", "Started", "Ready"]);
}

#[test]
fn a_failed_pod_points_to_its_logs_only_while_its_node_has_them() {
    let container = json!({"name": "c", "state": {"terminated": {"exitCode": 7, "reason": "Error"}}});
    let spec = json!({"nodeName": "a", "restartPolicy": "Never", "containers": [{"name": "c"}]});
    let pod = pod(spec, json!({"phase": "Failed", "containerStatuses": [container]}));
    for (has_logs, advice) in [(true, "kubectl logs"), (false, "a no longer has its logs")] {
        let mut why = blank(&pod);
        join(&mut why, Some(&pod), None, has_logs, NOW.parse().unwrap());
        assert!(why.pod.diagnosis.fixes[0].contains(advice), "{:?}", why.pod.diagnosis);
    }
}

//! Pods that launch together or not at all.

use super::*;

fn add_member(fixture: &mut Fixture, name: &str) {
    let metadata = json!({
        "labels": {"scheduling.x-k8s.io/pod-group": "ring"},
        "annotations": {"k8s.mesosphere.io/pod-group-min-size": "2"},
    });
    fixture.add_with(name, "1500m", metadata, json!({}));
}

#[test]
fn a_gang_launches_at_once_from_offers_that_arrive_separately() {
    let mut fixture = Fixture::new();
    add_member(&mut fixture, "one");
    fixture.offer(&[("a", 2.1), ("b", 2.1)]);
    fixture.wait(3);
    assert_eq!(fixture.take_calls(), ["REVIVE", "DECLINE 120"]);
    assert_eq!(fixture.reason("one"), "its group ring needs 2 pods, and has 1");
    add_member(&mut fixture, "two");
    fixture.offer(&[("a", 2.1)]);
    fixture.wait(1);
    assert_eq!(fixture.take_calls(), ["REVIVE"]);
    fixture.offer(&[("b", 2.1)]);
    assert_eq!(fixture.take_calls(), ["ACCEPT a one", "ACCEPT b two", "SUPPRESS"]);
    assert_eq!(fixture.notices.iter().filter(|notice| matches!(notice, Notice::Launched(..))).count(), 2);
}

#[test]
fn a_gang_that_cannot_launch_releases_its_offers_and_blocks_no_other_pod() {
    let mut fixture = Fixture::new();
    ["one", "two"].into_iter().for_each(|name| add_member(&mut fixture, name));
    fixture.wait(1);
    fixture.take_calls();
    fixture.offer(&[("a", 2.1), ("b", 1.0)]);
    assert_eq!(fixture.take_calls(), ["DECLINE 120"], "only b");
    fixture.wait(5);
    assert_eq!(fixture.take_calls(), ["DECLINE 120"]);
    assert_eq!(fixture.reason("two"), "its group ring needs room for 2 pods at once, and offers hold 1");
    fixture.wait(15);
    fixture.offer(&[("a", 2.1)]);
    assert_eq!(fixture.take_calls(), ["REVIVE"]);
    fixture.add("small", "1");
    assert_eq!(fixture.take_calls(), ["ACCEPT a small"]);
}

#[test]
fn members_on_one_agent_share_its_new_executor() {
    let mut fixture = Fixture::new();
    ["one", "two"].into_iter().for_each(|name| add_member(&mut fixture, name));
    fixture.offer(&[("a", 3.1)]);
    assert_eq!(fixture.take_calls(), ["REVIVE", "ACCEPT a one,two", "SUPPRESS"]);
    assert_eq!(fixture.launched[0].executor, fixture.launched[1].executor);
}

#[test]
fn a_failed_attempt_does_not_lose_the_revive_of_a_pod_that_waits_for_another() {
    let mut fixture = Fixture::new();
    fixture.run_pods(&[("a", "first", 0)]);
    let term = json!({"labelSelector": {"matchLabels": {"app": "first"}}, "topologyKey": "kubernetes.io/os"});
    let apart = json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}});
    fixture.add_with("second", "1", json!({}), apart);
    ["one", "two"].into_iter().for_each(|name| add_member(&mut fixture, name));
    fixture.offer(&[("b", 2.1)]);
    fixture.wait(5);
    fixture.take_calls();
    fixture.status("first", TaskState::TaskFinished, Source::Executor);
    assert_eq!(fixture.take_calls(), ["ACKNOWLEDGE", "REVIVE"]);
}

//! Priorities, preemption and nominated nodes.

use super::*;

#[test]
fn higher_priority_goes_first() {
    let mut fixture = Fixture::new();
    fixture.add("early", "2");
    fixture.add_with("urgent", "2", json!({}), json!({"priority": 5}));
    fixture.offer(&[("a", 2.1)]);
    assert_eq!(fixture.take_calls(), ["REVIVE", "ACCEPT a urgent"]);
}

#[test]
fn a_pod_whose_policy_is_never_preempts_nothing() {
    let mut fixture = Fixture::new();
    fixture.run_pods(&[("a", "mid", 5), ("a", "low", 1), ("b", "peer", 9), ("b", "three", 3)]);
    fixture.add_with("polite", "1", json!({}), json!({"priority": 8, "preemptionPolicy": "Never"}));
    fixture.wait(10);
    assert_eq!(fixture.victims(), [""; 0]);
}

#[test]
fn preemption_takes_the_least_important_victims_and_keeps_the_node_from_lower_priorities() {
    let mut fixture = Fixture::new();
    fixture.run_pods(&[("a", "mid", 5), ("a", "low", 1), ("b", "peer", 9), ("b", "three", 3)]);
    fixture.add_with("polite", "1", json!({}), json!({"priority": 8, "preemptionPolicy": "Never"}));
    fixture.wait(10);
    fixture.add_with("urgent", "2", json!({}), json!({"priority": 9}));
    fixture.wait(10);
    assert_eq!(fixture.victims(), ["mid", "low"]);

    fixture.take_calls();
    fixture.status("low", TaskState::TaskKilled, Source::Executor);
    fixture.offer(&[("a", 1.0)]);
    fixture.status("mid", TaskState::TaskKilled, Source::Executor);
    fixture.offer(&[("a", 2.0)]);
    assert_eq!(fixture.take_calls()[..4], ["ACKNOWLEDGE", "DECLINE 120", "ACKNOWLEDGE", "ACCEPT a urgent"]);
}

#[test]
fn a_nomination_ends_when_its_agent_goes() {
    let mut fixture = Fixture::new();
    fixture.run_pods(&[("a", "mid", 5), ("a", "low", 1), ("b", "peer", 9), ("b", "three", 3)]);
    fixture.add_with("urgent", "2", json!({}), json!({"priority": 9}));
    fixture.wait(10);
    assert_eq!(fixture.victims(), ["mid", "low"]);

    fixture.status("low", TaskState::TaskGoneByOperator, Source::Master);
    fixture.status("mid", TaskState::TaskGoneByOperator, Source::Master);
    fixture.agents.remove(0);
    fixture.handle_event(events::failure(&"a".into(), None));
    fixture.wait(5);
    assert!(fixture.notices.iter().any(|notice| matches!(notice, Notice::Nominated(_, None))));
}

#[test]
fn preemption_prefers_a_more_important_victim_to_breaking_a_budget() {
    for (allowed, expected) in [(1, "low"), (0, "three")] {
        let mut fixture = Fixture::new();
        fixture.run_pods(&[("a", "mid", 5), ("a", "low", 1), ("b", "peer", 9), ("b", "three", 3)]);
        let status =
            json!({"disruptionsAllowed": allowed, "currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 1});
        let budget = json!({"spec": {"selector": {"matchLabels": {"app": "low"}}}, "status": status});
        let name = mesolet_pod::NamespacedName { namespace: "default".to_owned(), name: "low".to_owned() };
        fixture.core.set_budget(&name, Some(&serde_json::from_value(budget).unwrap()));
        fixture.add_with("urgent", "1", json!({}), json!({"priority": 9}));
        fixture.wait(10);
        assert_eq!(fixture.victims(), [expected]);
    }
}

#[test]
fn a_victim_counts_for_what_its_task_holds_whatever_it_has_been_resized_to() {
    for cpu in ["1m", "1000"] {
        let mut fixture = Fixture::new();
        fixture.run_pods(&[("a", "mid", 5), ("a", "low", 1), ("b", "peer", 9), ("b", "other", 9)]);
        fixture.add_with("low", cpu, json!({}), json!({"priority": 1}));
        fixture.add_with("urgent", "1", json!({}), json!({"priority": 4}));
        fixture.wait(10);
        assert_eq!(fixture.victims(), ["low"], "{cpu}");
    }
}

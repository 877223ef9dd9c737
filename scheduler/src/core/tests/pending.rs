//! Explaining pending pods in a large cluster, where that is costly.

use super::*;

fn with_5000_agents() -> Fixture {
    let mut fixture = Fixture::new();
    fixture.agents.extend((2..5000).map(|number| &*format!("n{number}").leak()).map(|name| (name, name)));
    fixture.core.request_agent_list(fixture.now);
    fixture.wait(1);
    fixture
}

#[test]
fn replicas_share_one_explanation_and_another_pod_has_its_own() {
    let mut fixture = with_5000_agents();
    (0..100).for_each(|number| fixture.add(&format!("replica{number}"), "64"));
    fixture.add("other", "65");
    fixture.wait(3);
    assert_eq!(fixture.reason("replica99"), "needs 64 cpus; the largest agent has 2.1");
    assert_eq!(fixture.reason("other"), "needs 65 cpus; the largest agent has 2.1");
}

#[test]
fn missing_offers_are_no_reason_until_they_have_been_revived() {
    let mut fixture = with_5000_agents();
    for (number, gap) in [0, 1, 1, 2].into_iter().enumerate() {
        fixture.add(&format!("early{number}"), "1m");
        fixture.wait(gap);
        assert!(fixture.take_calls().contains(&"REVIVE".to_owned()));
        fixture.offer(&[("a", 2.1)]);
    }
    fixture.add("late", "1");
    fixture.wait(3);
    assert!(!fixture.take_calls().contains(&"REVIVE".to_owned()));
    assert_eq!(fixture.reason("late"), "");
    fixture.wait(4);
    assert!(fixture.reason("late").starts_with("no offers are coming"), "{}", fixture.reason("late"));
}

//! Telling why pods wait, in a cluster where that is costly.

use super::*;

fn with_5000_agents() -> Bench {
    let mut bench = Bench::new();
    bench.agents.extend((2..5000).map(|number| &*format!("n{number}").leak()).map(|name| (name, name)));
    bench.core.want_survey(bench.now);
    bench.pass(1);
    bench
}

#[test]
fn replicas_share_one_explanation_and_another_pod_has_its_own() {
    let mut bench = with_5000_agents();
    (0..100).for_each(|number| bench.add(&format!("replica{number}"), "64"));
    bench.add("other", "65");
    bench.pass(3);
    assert_eq!(bench.reason("replica99"), "needs 64 cpus; the largest agent has 2.1");
    assert_eq!(bench.reason("other"), "needs 65 cpus; the largest agent has 2.1");
}

#[test]
fn a_pod_does_not_blame_mesos_for_offers_that_have_yet_to_be_asked_for() {
    let mut bench = with_5000_agents();
    for (number, gap) in [0, 1, 1, 2].into_iter().enumerate() {
        bench.add(&format!("early{number}"), "1m");
        bench.pass(gap);
        assert!(bench.said().contains(&"REVIVE".to_owned()));
        bench.offer(&[("a", 2.1)]);
    }
    bench.add("late", "1");
    bench.pass(3);
    assert!(!bench.said().contains(&"REVIVE".to_owned()));
    assert_eq!(bench.reason("late"), "");
    bench.pass(4);
    assert!(bench.reason("late").starts_with("no offers are coming"), "{}", bench.reason("late"));
}

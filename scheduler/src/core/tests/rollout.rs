//! Upgrades of running executors.

use mesolet_contract::UpgradeState::{self, Blocked, Current, Outdated, RolledBack, Upgrading};
use mesolet_contract::{ExecutorResponse, Request, UpgradeStatus};

use super::*;

const AGENTS: [&str; 5] = ["a", "b", "c", "d", "e"];

impl Fixture {
    fn answer(&mut self, agent: &str, answer: ExecutorResponse) {
        let executor_id = "mesolet-0000000000000001".into();
        let message = Some(event::Message { agent_id: agent.into(), executor_id, data: answer.encode() });
        self.handle_event(Event { message, ..events::of(event::Type::Message) });
    }

    fn report(&mut self, agents: &[&str], state: UpgradeState) {
        let (version, sha256) = ("0.9".to_owned(), "old".to_owned());
        let upgrade_status = UpgradeStatus {
            generation: 2,
            version,
            sha256,
            state,
            detail: Some("why".into()),
            serves_load_balancers: true,
        };
        agents.iter().for_each(|agent| self.answer(agent, ExecutorResponse::UpgradeStatus(upgrade_status.clone())));
    }

    /// The agents that get such a request within `seconds`.
    fn agents_sent(&mut self, seconds: u64, wanted: impl Fn(Request) -> bool) -> String {
        self.wait(seconds);
        let messages = self.calls.drain(..).filter_map(|call| call.message);
        let messages = messages.filter(|message| wanted(Request::decode(&message.data).unwrap()));
        std::collections::BTreeSet::from_iter(messages.map(|message| message.agent_id.to_string()))
            .into_iter()
            .collect()
    }

    fn told_to_begin(&mut self, seconds: u64) -> String {
        self.agents_sent(seconds, |request| matches!(request, Request::Upgrade { begin: true, .. }))
    }

    fn rollout_states(&self) -> String {
        let views = serde_json::to_value(self.core.agent_views()).unwrap();
        Vec::from_iter(views.as_array().unwrap().iter().map(|view| view["rollout"].as_str().unwrap_or("-"))).join(" ")
    }
}

#[test]
fn one_executor_upgrades_first_and_then_a_few_at_a_time() {
    let mut fixture = Fixture::taking_over(&AGENTS, 2);
    assert_eq!(fixture.told_to_begin(5), "");
    fixture.report(&AGENTS[..4], Outdated);
    assert_eq!([fixture.told_to_begin(2), fixture.told_to_begin(20)], ["a", "a"]);
    fixture.report(&["a"], Outdated);
    assert_eq!(fixture.rollout_states(), "upgrading waiting waiting waiting unknown");
    let counts = serde_json::to_string(&fixture.core.rollout_counts()).unwrap();
    assert_eq!(counts, r#"{"unknown":1,"waiting":3,"upgrading":1}"#);
    fixture.report(&["a"], Current);
    let is_current = ["a", "b", "e", "unlisted"].map(|agent| fixture.core.has_current_settings(&agent.into()));
    assert_eq!(is_current, [true, false, false, false]);
    assert_eq!(fixture.told_to_begin(2), "bc");
    fixture.report(&["c", "e"], Current);
    assert_eq!(fixture.told_to_begin(2), "bd");
    fixture.report(&["b", "d"], Current);
    assert_eq!((fixture.told_to_begin(1000).as_str(), fixture.rollout_states()), ("", ["current"; 5].join(" ")));
}

#[test]
fn an_executor_that_keeps_a_setting_needs_a_restart_and_holds_no_other_back() {
    let mut fixture = Fixture::taking_over(&[], 2);
    fixture.core.launch_config.executor.args.push("--root-dir=/new".to_owned());
    let earlier = Fixture::taking_over(&AGENTS[..3], 2);
    (fixture.agents, fixture.executors) = (earlier.agents, earlier.executors);
    fixture.core.request_agent_list(fixture.now);
    fixture.wait(5);
    fixture.report(&AGENTS[..3], Outdated);
    assert_eq!(fixture.told_to_begin(2), "a");
    fixture.report(&["a"], Current);
    assert_eq!(
        (fixture.told_to_begin(2), fixture.rollout_states()),
        ("bc".into(), "needsRestart upgrading upgrading".into())
    );
    assert_eq!(json!(fixture.core.agent_views())[0]["rolloutDetail"], "it keeps its own --root-dir until it exits");
}

#[test]
fn an_upgrade_that_an_earlier_scheduler_began_takes_a_slot_but_is_not_told_to_begin() {
    let mut fixture = Fixture::taking_over(&["a", "b"], 2);
    fixture.report(&["a"], Outdated);
    fixture.report(&["b"], Upgrading);
    assert_eq!(fixture.told_to_begin(20), "");
    fixture.report(&["b"], Outdated);
    assert_eq!(fixture.told_to_begin(2), "a");
}

#[test]
fn a_rollback_or_a_death_during_an_upgrade_halts_the_rollout() {
    for dies in [false, true] {
        let mut fixture = Fixture::taking_over(&["a", "b"], 2);
        fixture.report(&["a", "b"], Outdated);
        assert_eq!(fixture.told_to_begin(2), "a");
        if dies {
            fixture.exit("a", 9)
        } else {
            fixture.report(&["a"], RolledBack)
        }
        assert_eq!(fixture.told_to_begin(1000), "");
        assert_eq!(fixture.rollout_states(), if dies { "- halted" } else { "rolledBack halted" });
    }
}

#[test]
fn an_executor_that_is_blocked_silent_or_gone_holds_no_other_back() {
    let mut fixture = Fixture::taking_over(&AGENTS[..4], 1);
    fixture.report(&AGENTS[..4], Outdated);
    assert_eq!(fixture.told_to_begin(2), "a");
    fixture.report(&["a"], Blocked);
    assert_eq!(fixture.told_to_begin(80), "b");
    assert_eq!(fixture.told_to_begin(20), "bc");
    fixture.exit("c", 0);
    assert_eq!(fixture.told_to_begin(6), "d");
    fixture.report(&["d"], Current);
    assert_eq!(
        (fixture.told_to_begin(2), fixture.rollout_states()),
        ("a".into(), "upgrading unknown - current".into())
    );
}

#[test]
fn with_no_parallelism_executors_are_only_asked() {
    let mut fixture = Fixture::taking_over(&["a"], 0);
    fixture.report(&["a"], Outdated);
    assert_eq!((fixture.told_to_begin(1000), fixture.rollout_states()), (String::new(), "halted".into()));
}

#[test]
fn a_task_joins_an_earlier_schedulers_executor_under_its_listed_description() {
    let mut fixture = Fixture::taking_over(&["a"], 1);
    fixture.add("web", "1");
    let info = fixture.executors[0].executor_info.clone();
    let offer = Offer { executor_ids: vec![info.executor_id.clone()], ..fixture.offer_of("a", 2.0) };
    fixture.handle_event(events::offers(vec![offer]));
    assert_eq!(fixture.launched[0].executor, Some(info));
}

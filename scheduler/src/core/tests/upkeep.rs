//! What the core does for executors rather than pods: upgrades, and sweeps after their death.

use mesolet_contract::UpgradeState::{self, Blocked, Current, Outdated, RolledBack, Upgrading};
use mesolet_contract::{Answer, Progress, Request, Standing, Summary, sweep};
use mesolet_proto::v1::FrameworkId;

use super::*;
use crate::Rollout;
use crate::roster::{Journal, Roster};

const AGENTS: [&str; 5] = ["a", "b", "c", "d", "e"];

impl Bench {
    /// A service's core that finds an earlier scheduler's executor on each of `agents`.
    fn taking_over(agents: &[&'static str], parallelism: usize) -> Self {
        let (mut launching, framework) = (launching(2), FrameworkId::new("f"));
        let timeout = Duration::from_secs(60);
        launching.rollout = Some(Rollout { parallelism, timeout, max_failures: 0, sha256: vec!["new".into()] });
        let executor_info = super::launching(1).executor.info(&framework, 1, Vec::new());
        let listed =
            |id: &&str| get_executors::Executor { executor_info: executor_info.clone(), agent_id: (*id).into() };
        let core = Core::new(Policy::example(), launching, Some(framework), Some(Duration::from_secs(3600)), 0);
        let executors = agents.iter().map(listed).collect();
        let mut bench = Self { core, agents: agents.iter().map(|id| (*id, *id)).collect(), executors, ..Self::new() };
        bench.hear(events::subscribed("f"));
        bench
    }

    fn say(&mut self, agent: &str, answer: Answer) {
        let executor_id = "mesolet-0000000000000001".into();
        let message = Some(event::Message { agent_id: agent.into(), executor_id, data: answer.encode() });
        self.hear(Event { message, ..events::of(event::Type::Message) });
    }

    fn stand(&mut self, agents: &[&str], state: UpgradeState) {
        let (version, sha256) = ("0.9".to_owned(), "old".to_owned());
        let standing = Standing { generation: 2, version, sha256, state, detail: Some("why".into()) };
        agents.iter().for_each(|agent| self.say(agent, Answer::Standing(standing.clone())));
    }

    /// The agents that get such a request within `seconds`.
    fn sent(&mut self, seconds: u64, wanted: impl Fn(Request) -> bool) -> String {
        self.pass(seconds);
        let messages = self.calls.drain(..).filter_map(|call| call.message);
        let messages = messages.filter(|message| wanted(Request::decode(&message.data).unwrap()));
        std::collections::BTreeSet::from_iter(messages.map(|message| message.agent_id.to_string()))
            .into_iter()
            .collect()
    }

    fn told_to_begin(&mut self, seconds: u64) -> String {
        self.sent(seconds, |request| matches!(request, Request::Upgrade { begin: true, .. }))
    }

    fn shown(&self) -> String {
        let views = serde_json::to_value(self.core.agent_views()).unwrap();
        Vec::from_iter(views.as_array().unwrap().iter().map(|view| view["rollout"].as_str().unwrap_or("-"))).join(" ")
    }

    fn exit(&mut self, agent: &str, status: i32) {
        let mut event = events::failure(&agent.into(), Some("mesolet-0000000000000001".into()));
        event.failure.as_mut().unwrap().status = Some(status);
        self.executors.retain(|executor| executor.agent_id.as_str() != agent);
        self.hear(event);
    }

    /// Offers an agent that has no executor, and gives the task that is launched there.
    fn offer_vacant(&mut self, agent: &str) -> Option<TaskInfo> {
        let (offer, before) = (Offer { executor_ids: vec![], ..self.offer_of(agent, 2.1) }, self.launched.len());
        self.hear(events::offers(vec![offer]));
        self.launched.get(before).cloned()
    }

    fn end(&mut self, task: &TaskInfo, state: TaskState) {
        let (task_id, agent_id) = (task.task_id.clone(), Some(task.agent_id.clone()));
        self.hear(events::update(TaskStatus { task_id, agent_id, state: state.into(), ..<_>::default() }));
    }
}

#[test]
fn one_executor_goes_first_and_then_a_few_at_a_time_each_told_until_it_answers() {
    let mut bench = Bench::taking_over(&AGENTS, 2);
    assert_eq!(bench.told_to_begin(5), "");
    bench.stand(&AGENTS[..4], Outdated);
    assert_eq!([bench.told_to_begin(2), bench.told_to_begin(20)], ["a", "a"]);
    bench.stand(&["a"], Outdated);
    assert_eq!(bench.shown(), "upgrading waiting waiting waiting unknown");
    let counts = serde_json::to_string(&bench.core.rollout_counts()).unwrap();
    assert_eq!(counts, r#"{"unknown":1,"waiting":3,"upgrading":1}"#);
    bench.stand(&["a"], Current);
    assert_eq!(bench.told_to_begin(2), "bc");
    bench.stand(&["c", "e"], Current);
    assert_eq!(bench.told_to_begin(2), "bd");
    bench.stand(&["b", "d"], Current);
    assert_eq!((bench.told_to_begin(1000).as_str(), bench.shown()), ("", ["current"; 5].join(" ")));
}

#[test]
fn an_upgrade_that_an_earlier_scheduler_began_takes_a_turn_but_is_not_told_to_begin() {
    let mut bench = Bench::taking_over(&["a", "b"], 2);
    bench.stand(&["a"], Outdated);
    bench.stand(&["b"], Upgrading);
    assert_eq!(bench.told_to_begin(20), "");
    bench.stand(&["b"], Outdated);
    assert_eq!(bench.told_to_begin(2), "a");
}

#[test]
fn going_back_or_dying_in_a_turn_halts_the_rollout() {
    for dies in [false, true] {
        let mut bench = Bench::taking_over(&["a", "b"], 2);
        bench.stand(&["a", "b"], Outdated);
        assert_eq!(bench.told_to_begin(2), "a");
        if dies {
            bench.exit("a", 9)
        } else {
            bench.stand(&["a"], RolledBack)
        }
        assert_eq!(bench.told_to_begin(1000), "");
        assert_eq!(bench.shown(), if dies { "- halted" } else { "rolledBack halted" });
    }
}

#[test]
fn an_executor_that_is_blocked_silent_or_gone_holds_no_other_back() {
    let mut bench = Bench::taking_over(&AGENTS[..4], 1);
    bench.stand(&AGENTS[..4], Outdated);
    assert_eq!(bench.told_to_begin(2), "a");
    bench.stand(&["a"], Blocked);
    assert_eq!(bench.told_to_begin(80), "b");
    assert_eq!(bench.told_to_begin(20), "bc");
    bench.exit("c", 0);
    assert_eq!(bench.told_to_begin(6), "d");
    bench.stand(&["d"], Current);
    assert_eq!((bench.told_to_begin(2), bench.shown()), ("a".into(), "upgrading unknown - current".into()));
}

#[test]
fn with_no_parallelism_executors_are_only_asked() {
    let mut bench = Bench::taking_over(&["a"], 0);
    bench.stand(&["a"], Outdated);
    assert_eq!((bench.told_to_begin(1000), bench.shown()), (String::new(), "halted".into()));
}

#[test]
fn an_executor_from_before_upgrades_gets_the_settings_and_tasks_under_its_own_description() {
    let mut bench = Bench::taking_over(&["a"], 1);
    bench.say("a", Answer::NotUnderstood { cause: "unknown variant".into() });
    assert_eq!(bench.sent(5, |request| matches!(request, Request::Configure(_))), "a");
    bench.say("a", Answer::Configured { generation: 2, refusal: None });
    assert_eq!((bench.sent(1000, |_| true), bench.shown()), (String::new(), "unsupported".into()));
    bench.add("web", "1");
    let info = bench.executors[0].executor_info.clone();
    let offer = Offer { executor_ids: vec![info.executor_id.clone()], ..bench.offer_of("a", 2.0) };
    bench.hear(events::offers(vec![offer]));
    assert_eq!(bench.launched[0].executor, Some(info));
}

#[test]
fn only_an_unclean_exit_is_swept_after_and_no_pod_joins_the_sweeper() {
    let mut bench = Bench::taking_over(&["a", "b"], 1);
    bench.exit("a", 9);
    bench.exit("b", 0);
    bench.said();
    bench.pass(3);
    assert_eq!((bench.said(), bench.offer_vacant("b")), (vec!["REVIVE".to_owned()], None));
    let task = bench.offer_vacant("a").unwrap();
    assert!(task.executor.clone().unwrap().command.unwrap().arguments.contains(&sweep::FLAG.to_owned()));
    assert_eq!(bench.said(), ["DECLINE 120", "ACCEPT a mesolet-sweep", "SUPPRESS"]);
    bench.add("web", "1");
    bench.offer(&[("a", 2.0)]);
    assert_eq!((bench.offer_vacant("a"), bench.launched.len()), (None, 1));
    bench.end(&task, TaskState::TaskFinished);
    assert_eq!(bench.offer_vacant("a").unwrap().name, "web.default");
}

#[test]
fn a_sweep_that_fails_or_is_lost_is_tried_again_but_not_for_ever() {
    let mut bench = Bench::taking_over(&["a"], 1);
    bench.exit("a", 9);
    for attempt in 0..20 {
        bench.pass(500);
        if let Some(task) = bench.offer_vacant("a").filter(|_| attempt % 2 == 0) {
            bench.end(&task, TaskState::TaskFailed);
        }
    }
    assert_eq!(bench.launched.len(), 12);
    assert_eq!(bench.said().last().unwrap(), "SUPPRESS");
    assert!(bench.core.needs_sweep(&"a".into(), "a"));
}

#[test]
fn a_pod_that_reaches_the_next_kubelet_makes_a_sweep_needless_though_it_never_runs() {
    let mut bench = Bench::taking_over(&["a"], 1);
    bench.exit("a", 9);
    bench.add("pulling", "1");
    let task = bench.offer_vacant("a").unwrap();
    for (summary, needs_sweep) in [(None, true), (Some(Summary::default()), false)] {
        let status = Progress { summary, ..Progress::new(TaskState::TaskStarting, "") }.to_status(task.task_id.clone());
        bench.hear(events::update(TaskStatus { agent_id: Some("a".into()), uuid: Some(vec![1]), ..status }));
        assert_eq!(bench.core.needs_sweep(&"a".into(), "a"), needs_sweep);
    }
}

#[test]
fn a_tasks_status_is_enough_to_ask_for_a_sweep_and_a_pod_that_runs_there_makes_it_needless() {
    for replaced in [false, true] {
        let mut bench = Bench::taking_over(&["a"], 1);
        bench.exit("a", 0);
        bench.fill(&[("a", "web", 0)]);
        bench.status("web", TaskState::TaskFailed, Source::Agent);
        assert_eq!(bench.offer_vacant("a"), None);
        if replaced {
            bench.add("next", "1");
            bench.offer_vacant("a").unwrap();
            bench.status("next", TaskState::TaskRunning, Source::Executor);
            bench.status("next", TaskState::TaskFinished, Source::Executor);
            bench.offer_vacant("a");
        }
        bench.pass(30);
        assert_eq!(bench.offer_vacant("a").is_some(), !replaced);
    }
}

#[test]
fn a_machine_that_comes_back_under_another_id_is_swept() {
    for given_up_on in [false, true] {
        let mut bench = Bench::taking_over(&["a"], 1);
        if given_up_on {
            bench.hear(events::failure(&"a".into(), None));
            bench.agents.clear();
        }
        bench.agents.push(("again", "a"));
        bench.core.want_survey(bench.now);
        bench.pass(60);
        assert!(sweep::is_task(&bench.offer_vacant("again").unwrap().task_id));
    }
}

#[test]
fn a_due_sweep_is_in_the_journal_until_it_is_done_and_the_next_scheduler_takes_it_up() {
    let journal_of = |bench: Bench| {
        let mut roster = Roster::new(bench.now, Bench::new().core, Journal::default());
        roster.unsaved();
        roster.core = bench.core;
        Journal::decode(roster.unsaved().expect("it has changed").encode().as_bytes()).unwrap()
    };
    for (leaves, returns_as) in [(false, "a"), (true, "again")] {
        let mut first = Bench::taking_over(&["a"], 1);
        if leaves {
            first.hear(events::failure(&"a".into(), None));
        } else {
            first.exit("a", 9);
        }
        let mut next = Bench::taking_over(&[], 1);
        next.core = Roster::new(next.now, next.core, journal_of(first)).core;
        next.agents.push((returns_as, "a"));
        next.core.want_survey(next.now);
        next.pass(60);
        let offer = Offer { hostname: "a".into(), ..next.offer_of(returns_as, 2.1) };
        next.hear(events::offers(vec![offer]));
        let task = next.launched[0].clone();
        assert!(sweep::is_task(&task.task_id));
        next.end(&task, TaskState::TaskFinished);
        assert!(!journal_of(next).encode().contains("sweeps"));
    }
}

#[test]
fn an_idle_executor_is_shut_down_only_on_a_drained_agent() {
    let mut bench = Bench::taking_over(&["a", "b"], 1);
    bench.core.join_cluster(None);
    let agent = |id: &str| get_agents::Agent {
        agent_info: AgentInfo { id: Some(id.into()), hostname: id.to_owned(), ..<_>::default() },
        drain_info: (id == "b").then(Default::default),
        ..<_>::default()
    };
    let survey = Survey { agents: vec![agent("a"), agent("b")], executors: bench.executors.clone(), ..<_>::default() };
    bench.core.surveyed(bench.now, Some(survey));
    bench.step();
    let shut_down = bench.calls.iter().filter_map(|call| Some(call.shutdown.as_ref()?.agent_id.as_str()));
    assert_eq!(Vec::from_iter(shut_down), ["b"]);
}

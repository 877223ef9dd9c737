//! A fixture that drives the core call by call, and the builders of events that other tests share.

mod admission;
mod drains;
mod gangs;
mod growth;
mod offers;
mod pending;
mod placement;
mod preemption;
mod readiness;
mod rollout;
mod service_ports;
mod starts;
mod sweeps;
mod takeover;
mod tasks;

use std::time::{Duration, Instant};

use mesolet_contract::{ContainerRole, ContainerState, ContainerSummary, EncodedKubeletConfig, ExecutorSpec, Program};
use mesolet_pod::{PodBundle, PodUid, ReferencedObjects};
use mesolet_proto::resources::{Resources, parse_resources};
use mesolet_proto::v1::master::response::{get_agents, get_executors};
use mesolet_proto::v1::scheduler::{Call, Event, call, event};
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{AgentId, AgentInfo, FrameworkId, Offer, OfferId, TaskInfo, TaskState, TaskStatus};
use serde_json::{Value, json};

use super::{Action, AgentList, Core, Notice};
use crate::policy::{LaunchConfig, Policy, RolloutPolicy};

pub(crate) fn resources(text: &str) -> Resources {
    parse_resources(text).unwrap().into()
}

pub(crate) fn launch_config(generation: u64) -> LaunchConfig {
    let program = Program::Installed("mesolet".to_owned());
    // Each scheduler of a framework describes its executors differently, as after an upgrade.
    let executor = ExecutorSpec { program, args: vec![format!("--{generation}")], shutdown_grace: Duration::ZERO };
    LaunchConfig {
        executor,
        settings: EncodedKubeletConfig { generation, ..<_>::default() },
        output_to_sandbox: false,
        rollout: None,
    }
}

pub(crate) fn bundle(name: &str, uid: &str, mut metadata: Value, spec: Value) -> PodBundle {
    metadata["name"] = json!(name);
    let pod = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
    PodBundle::new(PodUid::new(uid).unwrap(), pod, ReferencedObjects::default())
}

pub(crate) fn running_container() -> ContainerSummary {
    let (name, state) = ("c".to_owned(), ContainerState::Running);
    ContainerSummary { name, role: ContainerRole::Main, id: None, restarts: 0, ready: true, state, last_exit: None }
}

pub(crate) mod events {
    use mesolet_proto::v1::ExecutorId;

    use super::*;

    pub(crate) fn of(kind: event::Type) -> Event {
        Event { r#type: Some(kind.into()), ..Event::default() }
    }

    pub(crate) fn subscribed(id: &str) -> Event {
        let subscribed = Some(event::Subscribed { framework_id: FrameworkId::new(id), ..<_>::default() });
        Event { subscribed, ..of(event::Type::Subscribed) }
    }

    pub(crate) fn offers(offers: Vec<Offer>) -> Event {
        Event { offers: Some(event::Offers { offers }), ..of(event::Type::Offers) }
    }

    pub(crate) fn update(status: TaskStatus) -> Event {
        Event { update: Some(event::Update { status }), ..of(event::Type::Update) }
    }

    pub(crate) fn failure(agent: &AgentId, executor_id: Option<ExecutorId>) -> Event {
        let failure = Some(event::Failure { agent_id: Some(agent.clone()), executor_id, status: None });
        Event { failure, ..of(event::Type::Failure) }
    }
}

/// A core that is subscribed to a master with two agents, `a` and `b`, of 2.1 cpus each.
struct Fixture {
    core: Core,
    now: Instant,
    calls: Vec<Call>,
    notices: Vec<Notice>,
    launched: Vec<TaskInfo>,
    offers_made: u32,
    /// What the master lists. Each agent is an ID and a host name.
    agents: Vec<(&'static str, &'static str)>,
    executors: Vec<get_executors::Executor>,
}

impl Fixture {
    fn new() -> Self {
        let core = Core::new(Policy::example(), launch_config(1), None, None, 0);
        let mut fixture = Self {
            core,
            now: Instant::now(),
            calls: vec![],
            notices: vec![],
            launched: vec![],
            offers_made: 0,
            agents: vec![("a", "a"), ("b", "b")],
            executors: vec![],
        };
        fixture.handle_event(events::subscribed("f"));
        assert_eq!(fixture.take_calls(), ["SUPPRESS"]);
        fixture
    }

    /// A service's core that finds an earlier scheduler's executor on each of `agents`.
    fn taking_over(agents: &[&'static str], parallelism: usize) -> Self {
        let (mut launch_config, framework) = (launch_config(2), FrameworkId::new("f"));
        let timeout = Duration::from_secs(60);
        launch_config.rollout =
            Some(RolloutPolicy { parallelism, timeout, max_failures: 0, sha256: vec!["new".into()] });
        let executor_info = self::launch_config(1).executor.info(&framework, 1, resources("cpus:0.1;mem:64").to_vec());
        let listed =
            |id: &&str| get_executors::Executor { executor_info: executor_info.clone(), agent_id: (*id).into() };
        let core = Core::new(Policy::example(), launch_config, Some(framework), Some(Duration::from_secs(3600)), 0);
        let executors = agents.iter().map(listed).collect();
        let mut fixture = Self { core, agents: agents.iter().map(|id| (*id, *id)).collect(), executors, ..Self::new() };
        fixture.handle_event(events::subscribed("f"));
        fixture
    }

    fn step(&mut self) {
        self.core.advance(self.now);
        self.notices.extend(std::iter::from_fn(|| self.core.poll_notice()));
        for action in self.core.poll_actions() {
            let Action::Call(call) = action else {
                let agent = |&(id, host): &(&str, &str)| get_agents::Agent {
                    agent_info: AgentInfo { id: Some(id.into()), hostname: host.to_owned(), ..<_>::default() },
                    total_resources: resources("cpus:2.1;mem:1000").to_vec(),
                    active: true,
                    ..<_>::default()
                };
                let (agents, executors) = (self.agents.iter().map(agent).collect(), self.executors.clone());
                self.core.handle_agent_list(self.now, Some(AgentList { agents, executors, ..<_>::default() }));
                self.step();
                continue;
            };
            let operations = call.accept.iter().flat_map(|accept| &accept.operations);
            self.launched.extend(operations.flat_map(|it| it.launch.clone().unwrap().task_infos));
            self.calls.push(*call);
        }
    }

    fn handle_event(&mut self, event: Event) {
        self.core.handle_event(self.now, event);
        self.step();
    }

    fn wait(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while let Some(deadline) = self.core.poll_timeout().filter(|deadline| *deadline <= end) {
            self.now = self.now.max(deadline);
            self.step();
        }
        self.now = end;
    }

    /// The calls since this was last called: an `ACCEPT` with its pods, and a `DECLINE` with its seconds.
    fn take_calls(&mut self) -> Vec<String> {
        let summarize = |call: Call| match (&call.accept, &call.decline) {
            (Some(accept), _) => {
                let tasks = &accept.operations[0].launch.as_ref().unwrap().task_infos;
                let names: Vec<_> = tasks.iter().map(|task| task.name.replace(".default", "")).collect();
                format!("ACCEPT {} {}", tasks[0].agent_id, names.join(","))
            }
            (_, Some(decline)) => format!("DECLINE {}", decline.filters.unwrap().refuse_seconds()),
            _ => call.r#type().as_str_name().to_owned(),
        };
        self.calls.drain(..).map(summarize).collect()
    }

    fn add_with(&mut self, name: &str, cpu: &str, metadata: Value, mut spec: Value) {
        spec["containers"] = json!([{"name": "c", "resources": {"requests": {"cpu": cpu}}}]);
        self.core.upsert_from_api(self.now, bundle(name, name, metadata, spec), None);
        self.step();
    }

    fn add(&mut self, name: &str, cpu: &str) {
        self.add_with(name, cpu, json!({}), json!({}));
    }

    fn offer_of(&mut self, agent: &str, cpus: f64) -> Offer {
        self.offers_made += 1;
        let executor =
            self.launched.iter().rfind(|task| task.agent_id.as_str() == agent).and_then(|it| it.executor.clone());
        Offer {
            id: OfferId::new(self.offers_made.to_string()),
            agent_id: agent.into(),
            hostname: agent.to_owned(),
            resources: resources(&format!("cpus:{cpus};mem:400")).to_vec(),
            executor_ids: executor.into_iter().map(|info| info.executor_id).collect(),
            ..Offer::default()
        }
    }

    fn offer(&mut self, offers: &[(&str, f64)]) {
        let offers = offers.iter().map(|(agent, cpus)| self.offer_of(agent, *cpus)).collect();
        self.handle_event(events::offers(offers));
    }

    fn status(&mut self, name: &str, state: TaskState, source: Source) {
        let task = self.launched.iter().rfind(|task| task.name == format!("{name}.default")).unwrap();
        let (task_id, agent_id) = (task.task_id.clone(), Some(task.agent_id.clone()));
        let uuid = (source != Source::Master).then(|| vec![state as u8]);
        self.handle_event(events::update(TaskStatus {
            task_id,
            agent_id,
            uuid,
            state: state.into(),
            source: Some(source.into()),
            ..<_>::default()
        }));
    }

    fn exit(&mut self, agent: &str, status: i32) {
        let mut event = events::failure(&agent.into(), Some("mesolet-0000000000000001".into()));
        event.failure.as_mut().unwrap().status = Some(status);
        self.executors.retain(|executor| executor.agent_id.as_str() != agent);
        self.handle_event(event);
    }

    fn reason(&self, name: &str) -> &str {
        let about = self.notices.iter().rev().find_map(|notice| match notice {
            Notice::Pending(uid, _, explanation) if uid.as_str() == name => Some(explanation.message.as_str()),
            _ => None,
        });
        about.unwrap_or_default()
    }

    fn victims(&self) -> Vec<&str> {
        let victims = self.notices.iter().filter_map(|notice| match notice {
            Notice::Preempted { victim, .. } => Some(victim.as_str()),
            _ => None,
        });
        victims.collect()
    }

    /// Runs pods of one cpu each, given as agent, name and priority.
    fn run_pods(&mut self, pods: &[(&str, &str, i32)]) {
        for (index, (agent, name, priority)) in pods.iter().enumerate() {
            self.add_with(name, "1", json!({"labels": {"app": name}}), json!({"priority": priority}));
            let first = pods[..index].iter().all(|(other, ..)| other != agent);
            self.offer(&[(agent, if first { 2.1 } else { 1.0 })]);
            self.status(name, TaskState::TaskRunning, Source::Executor);
        }
        self.wait(1);
        self.take_calls();
    }
}

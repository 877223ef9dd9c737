//! A master for thousands of agents that do not exist. Each has an executor, and a task runs as soon as it is launched.
//!
//! It offers as Mesos does: once a second and on `REVIVE`, every agent that is neither on offer nor filtered.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::{Stream, StreamExt, stream};
use mesolet_contract::{ExecutorResponse, ExecutorSpec, Program, Request, StatusUpdate, UpgradeState, UpgradeStatus};
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::master::response::{GetAgents, GetExecutors, get_agents, get_executors};
use mesolet_proto::v1::scheduler::{Call, Event, call, event};
use mesolet_proto::v1::task_status::Source;
use mesolet_proto::v1::{
    AgentId, AgentInfo, ExecutorInfo, Filters, Offer, OfferId, TaskId, TaskState, TaskStatus, master,
};
use mesolet_proto::{Encoding, recordio};

use super::{CPUS, FRAMEWORK, MEMORY_MIB, node_name};

const WIRE: Encoding = Encoding::Protobuf;

struct Agent {
    free: Resources,
    on_offer: bool,
    filtered_until: Instant,
}

struct Master {
    agents: BTreeMap<AgentId, Agent>,
    total: Resources,
    executor: ExecutorInfo,
    events: Option<UnboundedSender<Bytes>>,
    suppressed: bool,
}

type Shared = Arc<Mutex<Master>>;

/// An agent's ID, its host name and the ID of its offer are the same string.
pub(super) async fn serve(listener: tokio::net::TcpListener, count: usize) {
    let total: Resources = format!("cpus:{CPUS};mem:{MEMORY_MIB};disk:100000;ports:[31000-32000]").parse().unwrap();
    let (program, args) = (Program::Installed("mesolet".into()), vec!["--kubelet-port=10250".into()]);
    let executor =
        ExecutorSpec { program, args, shutdown_grace: Duration::ZERO }.info(&FRAMEWORK.into(), 1, Vec::new());
    let agent = || Agent { free: total.clone(), on_offer: false, filtered_until: Instant::now() };
    let agents = (0..count).map(|number| (AgentId::new(node_name(number)), agent())).collect();
    let master = Arc::new(Mutex::new(Master { agents, total, executor, events: None, suppressed: false }));
    let routes = Router::new().route("/api/v1", post(operator)).route("/api/v1/scheduler", post(scheduler));
    let serving = axum::serve(listener, routes.with_state(master.clone()));
    let allocating = async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            master.lock().unwrap().allocate();
        }
    };
    tokio::select! {
        ended = serving.into_future() => ended.unwrap(),
        () = allocating => {}
    }
}

fn subscription(records: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    let headers = [("Content-Type", WIRE.media_type()), ("Mesos-Stream-Id", "stream")];
    (headers, Body::from_stream(records.map(Ok::<_, Infallible>))).into_response()
}

async fn operator(State(master): State<Shared>, body: Bytes) -> Response {
    use master::call::Type;
    let (call, master) = (WIRE.decode::<master::Call>(&body).unwrap(), master.lock().unwrap());
    let mut response = master::Response::default();
    match call.r#type() {
        Type::GetAgents => response.get_agents = Some(master.listed_agents()),
        Type::GetExecutors => {
            let listed =
                |id: &AgentId| get_executors::Executor { executor_info: master.executor.clone(), agent_id: id.clone() };
            response.get_executors = Some(GetExecutors { executors: master.agents.keys().map(listed).collect() });
        }
        Type::GetMaintenanceSchedule => response.get_maintenance_schedule = Some(<_>::default()),
        Type::Subscribe => {
            let get_state =
                Some(master::response::GetState { get_agents: Some(master.listed_agents()), ..<_>::default() });
            let subscribed = Some(master::event::Subscribed { get_state, heartbeat_interval_seconds: Some(3600.0) });
            let event =
                master::Event { r#type: Some(master::event::Type::Subscribed.into()), subscribed, ..<_>::default() };
            return subscription(stream::iter([recordio::encode(&WIRE.encode(&event))]).chain(stream::pending()));
        }
        _ => return StatusCode::NOT_IMPLEMENTED.into_response(),
    }
    ([("Content-Type", WIRE.media_type())], WIRE.encode(&response)).into_response()
}

async fn scheduler(State(master): State<Shared>, body: Bytes) -> Response {
    let (call, mut master) = (WIRE.decode::<Call>(&body).unwrap(), master.lock().unwrap());
    match call.r#type() {
        call::Type::Subscribe => {
            let (events, records) = unbounded();
            (master.events, master.suppressed) = (Some(events), false);
            master.agents.values_mut().for_each(|agent| agent.on_offer = false);
            let (framework_id, heartbeat_interval_seconds) = (FRAMEWORK.into(), Some(3600.0));
            let subscribed = Some(event::Subscribed { framework_id, heartbeat_interval_seconds, master_info: None });
            master.send_event(event::Type::Subscribed, Event { subscribed, ..<_>::default() });
            return subscription(records);
        }
        call::Type::Suppress => master.suppressed = true,
        call::Type::Revive => {
            master.suppressed = false;
            master.agents.values_mut().for_each(|agent| agent.filtered_until = Instant::now());
            master.allocate();
        }
        call::Type::Decline => call.decline.into_iter().for_each(|it| master.take_back(&it.offer_ids, it.filters)),
        call::Type::Accept => call.accept.into_iter().for_each(|accept| master.accept(accept)),
        call::Type::Acknowledge => {
            let call::Acknowledge { agent_id, task_id, uuid } = call.acknowledge.unwrap();
            if uuid == [TaskState::TaskStarting as u8] {
                master.report(agent_id, task_id, TaskState::TaskRunning);
            }
        }
        call::Type::Message => master.answer(call.message.unwrap()),
        _ => {}
    }
    StatusCode::ACCEPTED.into_response()
}

impl Master {
    fn send_event(&self, kind: event::Type, event: Event) {
        let record = recordio::encode(&WIRE.encode(&Event { r#type: Some(kind.into()), ..event }));
        _ = self.events.as_ref().map(|events| events.unbounded_send(record));
    }

    fn listed_agents(&self) -> GetAgents {
        let listed = |id: &AgentId| get_agents::Agent {
            agent_info: AgentInfo { id: Some(id.clone()), hostname: id.to_string(), ..<_>::default() },
            active: true,
            total_resources: self.total.to_vec(),
            ..<_>::default()
        };
        GetAgents { agents: self.agents.keys().map(listed).collect(), ..<_>::default() }
    }

    fn allocate(&mut self) {
        if self.suppressed || self.events.is_none() {
            return;
        }
        let due = self.agents.iter_mut().filter(|(_, agent)| !agent.on_offer && agent.filtered_until <= Instant::now());
        let offers = Vec::from_iter(due.map(|(id, agent)| {
            agent.on_offer = true;
            Offer {
                id: OfferId::new(id.as_str()),
                framework_id: FRAMEWORK.into(),
                agent_id: id.clone(),
                hostname: id.to_string(),
                resources: agent.free.to_vec(),
                executor_ids: vec![self.executor.executor_id.clone()],
                ..<_>::default()
            }
        }));
        if !offers.is_empty() {
            self.send_event(event::Type::Offers, Event { offers: Some(event::Offers { offers }), ..<_>::default() });
        }
    }

    fn take_back(&mut self, offers: &[OfferId], filters: Option<Filters>) {
        let until = Instant::now() + Duration::from_secs_f64(filters.unwrap_or_default().refuse_seconds());
        for offer in offers {
            let agent = self.agents.get_mut(&AgentId::new(offer.as_str())).unwrap();
            (agent.on_offer, agent.filtered_until) = (false, until);
        }
    }

    fn accept(&mut self, accept: call::Accept) {
        self.take_back(&accept.offer_ids, accept.filters);
        for task in accept.operations.into_iter().flat_map(|operation| operation.launch.unwrap().task_infos) {
            self.agents.get_mut(&task.agent_id).unwrap().free -= Resources::from(task.resources);
            self.report(task.agent_id, task.task_id, TaskState::TaskStarting);
        }
    }

    fn report(&self, agent: AgentId, task: TaskId, state: TaskState) {
        let (agent_id, uuid, source) = (Some(agent), Some(vec![state as u8]), Some(Source::Executor.into()));
        let status = TaskStatus { agent_id, uuid, source, ..StatusUpdate::new(state, "").to_status(task) };
        self.send_event(event::Type::Update, Event { update: Some(event::Update { status }), ..<_>::default() });
    }

    fn answer(&self, call::Message { agent_id, executor_id, data }: call::Message) {
        let answer = match Request::decode(&data).unwrap() {
            Request::Configure(settings) => {
                ExecutorResponse::Configured { generation: settings.generation, refusal: None }
            }
            Request::Upgrade { release, .. } => {
                let (generation, (version, sha256, detail)) = (release.settings.generation, Default::default());
                ExecutorResponse::UpgradeStatus(UpgradeStatus {
                    generation,
                    version,
                    sha256,
                    state: UpgradeState::Current,
                    serves_load_balancers: true,
                    detail,
                })
            }
            Request::Update { .. } => return,
        };
        let message = Some(event::Message { agent_id, executor_id, data: answer.encode() });
        self.send_event(event::Type::Message, Event { message, ..<_>::default() });
    }
}

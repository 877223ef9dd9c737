//! A cluster in this process, and a framework that speaks protobuf to it.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use mesolet_local::{Agent, AgentSettings, Master, MasterSettings, MasterTimeouts, ServerSettings};
use mesolet_proto::Encoding;
use mesolet_proto::client::{ClientEvent, MasterClient, SchedulerClient, Settings};
use mesolet_proto::v1::scheduler::{Event, call};
use mesolet_proto::v1::{AgentId, Offer, TaskState, TaskStatus};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.unwrap_or_else(|_| panic!("timed out: {what}"))
}

pub(crate) async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    within(what, async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

pub(crate) fn message<M: DeserializeOwned>(json: Value) -> M {
    serde_json::from_value(json).unwrap()
}

pub(crate) fn is_running(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub(crate) fn pid_of(status: &TaskStatus) -> u32 {
    status.container_status.as_ref().unwrap().executor_pid.unwrap()
}

pub(crate) async fn post(address: SocketAddr, path: &str, body: Value) -> u16 {
    let client = mesolet_daemon::http::client().build().unwrap();
    client.post(format!("http://{address}{path}")).json(&body).send().await.unwrap().status().as_u16()
}

pub(crate) async fn add_fault(address: SocketAddr, rule: Value) {
    assert_eq!(post(address, "/faults", rule).await, 200);
}

pub(crate) async fn until_hit(address: SocketAddr) {
    let client = mesolet_daemon::http::client().build().unwrap();
    until("the fault rule to match", async || {
        let rules: Value = client.get(format!("http://{address}/faults")).send().await.unwrap().json().await.unwrap();
        rules[0]["hits"] != 0
    })
    .await;
}

pub(crate) async fn clear_faults(address: SocketAddr) {
    let client = mesolet_daemon::http::client().build().unwrap();
    client.delete(format!("http://{address}/faults")).send().await.unwrap().error_for_status().unwrap();
}

pub(crate) fn operator(master: SocketAddr) -> MasterClient {
    MasterClient::new(master.into(), &Settings::default()).unwrap()
}

pub(crate) struct TestCluster {
    pub dir: TempDir,
    pub master: Master,
}

pub(crate) async fn start_master(dir: &Path, listen: SocketAddr, adjust: impl FnOnce(&mut MasterTimeouts)) -> Master {
    let mut timeouts = MasterTimeouts { allocation_interval: Duration::from_millis(50), ..Default::default() };
    adjust(&mut timeouts);
    Master::start(&ServerSettings::new(dir.to_owned(), listen), &MasterSettings { timeouts, ..Default::default() })
        .await
        .unwrap()
}

/// Each master and agent gets its own loopback address, so that no other test can take its port while it restarts.
fn own_address() -> SocketAddr {
    let [a, b, c, ..] = uuid::Uuid::new_v4().into_bytes();
    SocketAddr::from(([127, a | 1, b, c & 0x7f | 1], 0))
}

impl TestCluster {
    pub(crate) async fn start(adjust: impl FnOnce(&mut MasterTimeouts)) -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { master: start_master(dir.path(), own_address(), adjust).await, dir }
    }

    pub(crate) fn agent_settings(&self, name: &str) -> (ServerSettings, AgentSettings) {
        let server = ServerSettings::new(self.dir.path().join(name), own_address());
        let (master, resources) = (self.master.address().to_string(), "cpus:1;mem:256;disk:100".to_owned());
        let mut settings = AgentSettings { master, resources, ..Default::default() };
        settings.timeouts.executor_reregistration = Duration::from_millis(50);
        (ServerSettings { hostname: Some(name.to_owned()), ..server }, settings)
    }

    pub(crate) async fn agent(&self, name: &str) -> Agent {
        let (server, settings) = self.agent_settings(name);
        Agent::start(&server, settings).await.unwrap()
    }

    /// A command that runs until the test's directory is gone, so that a failed test leaves no process.
    pub(crate) fn long_command(&self) -> String {
        format!("while [ -d {} ]; do sleep 0.2; done", self.dir.path().display())
    }
}

pub(crate) struct TestFramework {
    pub client: SchedulerClient,
    subscribe: call::Subscribe,
    events: Vec<Event>,
}

impl TestFramework {
    pub(crate) fn new(master: SocketAddr) -> Self {
        let settings = Settings { encoding: Encoding::Protobuf, ..Settings::default() };
        let capabilities = [json!({"type": "PARTITION_AWARE"})];
        let info = json!({"user": "root", "name": "test", "checkpoint": true, "failover_timeout": 600, "capabilities": capabilities});
        let client = SchedulerClient::new(master.into(), &settings).unwrap();
        Self { client, subscribe: message(json!({"framework_info": info})), events: Vec::new() }
    }

    pub(crate) async fn take<T>(&mut self, what: &str, mut pick: impl FnMut(&mut Event) -> Option<T>) -> T {
        within(what, async {
            loop {
                if let Some(found) = self.events.iter_mut().find_map(&mut pick) {
                    return found;
                }
                if let ClientEvent::Event(event) = self.client.next(|| self.subscribe.clone()).await {
                    self.events.push(event);
                }
            }
        })
        .await
    }

    pub(crate) async fn subscribed(&mut self) {
        self.take("SUBSCRIBED", |event| event.subscribed.take()).await;
    }

    pub(crate) async fn offer(&mut self) -> Offer {
        self.take("an offer", |event| event.offers.as_mut()?.offers.pop()).await
    }

    /// Waits for the status, and acknowledges it if it has a UUID.
    pub(crate) async fn status(&mut self, task: &str, state: TaskState) -> TaskStatus {
        let wanted = |status: &TaskStatus| status.task_id.as_str() == task && status.state() == state;
        let status = self.take(state.as_str_name(), |event| event.update.take_if(|it| wanted(&it.status))).await.status;
        if let Some((uuid, agent_id)) = status.uuid.clone().zip(status.agent_id.clone()) {
            self.client.send(call::Acknowledge { agent_id, task_id: task.into(), uuid });
            assert!(self.client.flush().await);
        }
        status
    }

    /// `more` holds the task's command or its executor.
    pub(crate) fn launch(&mut self, offer: &Offer, task: &str, mut more: Value) {
        (more["name"], more["task_id"], more["agent_id"]) =
            (json!(task), json!({"value": task}), json!(offer.agent_id));
        more["resources"] = json!([{"name": "cpus", "type": "SCALAR", "scalar": {"value": 0.5}}]);
        let operations = [json!({"type": "LAUNCH", "launch": {"task_infos": [more]}})];
        self.client.send(message::<call::Accept>(json!({"offer_ids": [offer.id], "operations": operations})));
    }

    pub(crate) async fn run(&mut self, offer: &Offer, task: &str, command: &str) -> TaskStatus {
        self.launch(offer, task, json!({"command": {"value": command}}));
        self.status(task, TaskState::TaskStarting).await;
        self.status(task, TaskState::TaskRunning).await
    }

    pub(crate) fn kill(&mut self, task: &str) {
        self.client.send(call::Kill { task_id: task.into(), ..Default::default() });
    }

    pub(crate) fn reconcile(&mut self, task: &str, agent: &AgentId) {
        let tasks = vec![call::reconcile::Task { task_id: task.into(), agent_id: Some(agent.clone()) }];
        self.client.send(call::Reconcile { tasks });
    }
}

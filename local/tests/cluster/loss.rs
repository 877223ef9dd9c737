//! Agents and executors that stop answering, and that come back or do not.

use std::time::Duration;

use mesolet_local::{Agent, Error};
use mesolet_proto::v1::task_status::Reason;
use mesolet_proto::v1::{TaskState, master, scheduler};
use serde_json::json;

use crate::harness::{
    TestCluster, TestFramework, add_fault, clear_faults, is_running, message, operator, pid_of, start_master, until,
    within,
};

#[tokio::test]
async fn a_partitioned_agent_is_unreachable_and_returns_with_its_task() {
    let cluster = TestCluster::start(|timeouts| timeouts.agent_ping = Duration::from_millis(300)).await;
    let (agent, mut framework) = (cluster.agent("a").await, TestFramework::new(cluster.master.address()));
    let offer = framework.offer().await;
    let pid = pid_of(&framework.run(&offer, "t", &cluster.long_command()).await);

    add_fault(agent.address(), json!({"peer": "master", "direction": "to", "action": "drop"})).await;
    assert!(framework.status("t", TaskState::TaskUnreachable).await.unreachable_time.is_some());
    assert_eq!(framework.take("FAILURE", |event| event.failure.take()).await.agent_id.as_ref(), Some(&offer.agent_id));
    framework.kill("t");
    framework.status("t", TaskState::TaskUnknown).await;

    clear_faults(agent.address()).await;
    let back =
        |event: &mut scheduler::Event| event.update.take_if(|it| it.status.reason() == Reason::AgentReregistered);
    assert_eq!(framework.take("the return", back).await.status.state(), TaskState::TaskRunning);
    assert!(is_running(pid), "a kill for an unreachable task is not kept");
}

#[tokio::test]
async fn an_agent_that_is_marked_gone_ends_its_tasks_and_starts_again_as_another() {
    let cluster = TestCluster::start(|_| {}).await;
    let (agent, mut framework) = (cluster.agent("a").await, TestFramework::new(cluster.master.address()));
    let offer = framework.offer().await;
    let pid = pid_of(&framework.run(&offer, "t", &cluster.long_command()).await);

    let gone: master::Call =
        message(json!({"type": "MARK_AGENT_GONE", "mark_agent_gone": {"agent_id": offer.agent_id}}));
    operator(cluster.master.address()).call(gone).await.unwrap();
    framework.status("t", TaskState::TaskGoneByOperator).await;
    assert!(matches!(within("the agent's end", agent.ended()).await, Err(Error::ShutDownByMaster(_))));
    assert!(!is_running(pid));
    agent.stop().await;

    let _again = cluster.agent("a").await;
    while framework.offer().await.agent_id == offer.agent_id {}
}

#[tokio::test]
async fn a_restarted_agent_keeps_its_id_reservations_and_tasks_but_not_other_resources() {
    let cluster = TestCluster::start(|_| {}).await;
    let (agent, mut framework) = (cluster.agent("a").await, TestFramework::new(cluster.master.address()));
    let (offer, operator) = (framework.offer().await, operator(cluster.master.address()));
    let reservations = [json!({"type": "DYNAMIC", "role": "kept"})];
    let disk = json!({"name": "disk", "type": "SCALAR", "scalar": {"value": 10}, "reservations": reservations});
    let reserve = json!({"agent_id": offer.agent_id, "resources": [disk]});
    operator
        .call(message::<master::Call>(json!({"type": "RESERVE_RESOURCES", "reserve_resources": reserve})))
        .await
        .unwrap();
    let offer = framework.offer().await;
    let pid = pid_of(&framework.run(&offer, "t", &cluster.long_command()).await);

    let (mut server, settings) = cluster.agent_settings("a");
    server.listen = agent.address();
    assert!(matches!(Agent::start(&server, settings.clone()).await, Err(Error::Locked(_))));
    agent.stop().await;
    let mut larger = settings.clone();
    larger.resources = "cpus:2;mem:256;disk:100".into();
    assert!(matches!(Agent::start(&server, larger).await, Err(Error::Reconfigured { what: "resources", .. })));

    let _agent = Agent::start(&server, settings).await.unwrap();
    until("the agent to rejoin", async || operator.agents().await.unwrap().agents[0].reregistered_time.is_some()).await;
    let listed = operator.agents().await.unwrap().agents.remove(0);
    assert_eq!(listed.agent_info.id, Some(offer.agent_id));
    assert!(listed.total_resources.iter().any(|resource| resource.reserved_role() == Some("kept")));
    assert!(is_running(pid));
    framework.kill("t");
    framework.status("t", TaskState::TaskKilled).await;
    assert!(!is_running(pid));
}

#[tokio::test]
async fn an_agent_that_does_not_rejoin_a_restarted_master_becomes_unreachable() {
    let cluster = TestCluster::start(|_| {}).await;
    let (agent, address) = (cluster.agent("a").await, cluster.master.address());
    let id = TestFramework::new(address).offer().await.agent_id;
    agent.stop().await;
    cluster.master.stop().await;

    let master = start_master(cluster.dir.path(), address, |_| {}).await;
    assert_eq!(operator(address).agents().await.unwrap().recovered_agents[0].id.as_ref(), Some(&id));
    master.stop().await;

    let _master = start_master(cluster.dir.path(), address, |it| it.agent_reregister = Duration::ZERO).await;
    let mut framework = TestFramework::new(address);
    framework.subscribed().await;
    framework.reconcile("t", &id);
    framework.status("t", TaskState::TaskUnreachable).await;
}

#[tokio::test]
async fn an_executor_that_never_subscribes_is_destroyed() {
    let cluster = TestCluster::start(|_| {}).await;
    let (server, mut settings) = cluster.agent_settings("a");
    settings.timeouts.executor_registration = Duration::from_millis(100);
    let _agent = Agent::start(&server, settings).await.unwrap();
    let mut framework = TestFramework::new(cluster.master.address());
    let offer = framework.offer().await;
    let executor = json!({"executor_id": {"value": "e"}, "command": {"value": cluster.long_command()}});
    framework.launch(&offer, "t", json!({"executor": executor}));
    assert_eq!(framework.status("t", TaskState::TaskFailed).await.reason(), Reason::ExecutorRegistrationTimeout);
}

#[tokio::test]
async fn an_offer_that_is_held_too_long_is_rescinded() {
    let cluster = TestCluster::start(|timeouts| timeouts.offer = Some(Duration::from_millis(50))).await;
    let (_agent, mut framework) = (cluster.agent("a").await, TestFramework::new(cluster.master.address()));
    let offer = framework.offer().await;
    assert_eq!(framework.take("RESCIND", |event| event.rescind.take()).await.offer_id, offer.id);
}

//! The hooks under `/faults`, and how master and agent recover from the faults.

use mesolet_proto::v1::TaskState;
use mesolet_proto::v1::task_status::Reason;
use serde_json::json;

use crate::harness::{
    TestCluster, TestFramework, add_fault, clear_faults, is_running, operator, pid_of, post, until_hit,
};

#[tokio::test]
async fn a_dropped_launch_and_a_dropped_kill_are_reconciled_when_the_agent_reconnects() {
    let cluster = TestCluster::start(|_| {}).await;
    let (_agents, master) = ([cluster.agent("a").await, cluster.agent("b").await], cluster.master.address());
    let mut framework = TestFramework::new(master);
    let offers = [framework.offer().await, framework.offer().await];
    assert_ne!(offers[0].agent_id, offers[1].agent_id);
    let pid = pid_of(&framework.run(&offers[0], "killed", &cluster.long_command()).await);

    for kind in ["KILL", "LAUNCH"] {
        add_fault(master, json!({"peer": "agent", "direction": "to", "type": kind, "action": "drop"})).await;
        match kind {
            "KILL" => framework.kill("killed"),
            _ => framework.launch(&offers[1], "lost", json!({"command": {"value": "true"}})),
        }
        until_hit(master).await;
        clear_faults(master).await;
    }
    assert!(is_running(pid));

    assert_eq!(post(master, "/faults/disconnect", json!({"peer": "agent"})).await, 200);
    assert_eq!(framework.status("lost", TaskState::TaskDropped).await.reason(), Reason::Reconciliation);
    framework.status("killed", TaskState::TaskKilled).await;
    assert!(!is_running(pid));
}

#[tokio::test]
async fn a_held_call_takes_effect_only_when_it_is_released() {
    let cluster = TestCluster::start(|_| {}).await;
    let (_agent, master) = (cluster.agent("a").await, cluster.master.address());
    add_fault(master, json!({"peer": "scheduler", "direction": "from", "type": "ACCEPT", "action": "hold"})).await;
    let mut framework = TestFramework::new(master);
    let offer = framework.offer().await;
    framework.launch(&offer, "t", json!({"command": {"value": "true"}}));
    until_hit(master).await;
    assert_eq!(operator(master).state().await.unwrap().get_tasks.unwrap().tasks, []);
    clear_faults(master).await;
    framework.status("t", TaskState::TaskStarting).await;
}

#[tokio::test]
async fn an_update_that_is_lost_with_its_stream_is_resent_on_the_next_subscription() {
    let cluster = TestCluster::start(|_| {}).await;
    let (_agent, master) = (cluster.agent("a").await, cluster.master.address());
    let disconnect =
        json!({"peer": "scheduler", "direction": "to", "type": "UPDATE", "action": "disconnect", "times": 1});
    add_fault(master, disconnect).await;
    add_fault(master, json!({"peer": "scheduler", "direction": "to", "action": {"delay_ms": 5}})).await;
    let mut framework = TestFramework::new(master);
    framework.subscribed().await;
    let offer = framework.offer().await;
    framework.run(&offer, "t", "true").await;
    framework.subscribed().await;
}

#[tokio::test]
async fn a_rule_that_could_never_match_is_refused() {
    let cluster = TestCluster::start(|_| {}).await;
    let master = cluster.master.address();
    assert_eq!(post(master, "/faults", json!({"peer": "executor", "direction": "to", "action": "drop"})).await, 400);
    assert_eq!(post(master, "/faults", json!({"peer": "agent", "direction": "to", "action": "dorp"})).await, 422);
}

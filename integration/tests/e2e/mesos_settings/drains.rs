//! `DRAIN_AGENT` and `REACTIVATE_AGENT`.

use std::fs;

use mesolet_integration::*;
use serde_json::{Value, json};

use super::fixture::{Fixture, NODE};

const STOPS_WHEN_TOLD: &str = "trap 'touch /stopping' TERM; until [ -e /end ]; do sleep 0.1; done";

fn agent_is_draining(fixture: &Fixture) -> bool {
    let agent = fixture.machine.call_mesos(fixture.mesos.agent(), &json!({"type": "GET_AGENT"}));
    agent["get_agent"]["drain_config"].is_object()
}

fn wait_until_drained(fixture: &Fixture) {
    wait_for("the master to say DRAINED", || fixture.agent()["drain_info"]["state"] == "DRAINED");
}

#[test]
fn a_drain_leaves_no_executor_and_ends_no_task_before_its_pod() {
    let machine = Machine::start(Runtime::Cri);
    let fixture = Fixture::start(&machine, &[], &[]);
    let scheduler = fixture.start_scheduler(&[]);
    let task_of = |name: &str| fixture.mesos.tasks().into_iter().find(|task| task["name"] == format!("{name}.default"));

    machine.step("by the time that the master says DRAINED the executor has gone, and a longer limit adds no grace");
    fixture.create_pod("quick", json!({"terminationGracePeriodSeconds": 1, "containers": [{"sh": STOPS_WHEN_TOLD}]}));
    fixture.wait_until_running("quick");
    fixture.call_for_agent("DRAIN_AGENT", json!({"max_grace_period": {"seconds": 3600}}));
    wait_until_drained(&fixture);
    assert_eq!(fixture.executors(), [Value::Null; 0]);
    fixture.call_for_agent("REACTIVATE_AGENT", json!({}));

    machine.step("an idle executor notices a drain that no scheduler sees");
    // The scheduler uncordons the Node when it next polls the master, or when it starts.
    drop(scheduler);
    let scheduler = fixture.start_scheduler(&[]);
    fixture.create_pod("done", json!({"restartPolicy": "Never", "containers": [{"sh": "true"}]}));
    fixture.plane.wait_for_field("pod/done", "/status/phase", "Succeeded");
    wait_for("its end to be acknowledged", || {
        fixture.mesos.query("GET_TASKS")["tasks"].as_array().is_none_or(Vec::is_empty)
    });
    assert_eq!(fixture.mesos.tasks().len(), 2, "a launch was dropped");
    drop(scheduler);
    fixture.call_for_agent("DRAIN_AGENT", json!({}));
    wait_until_drained(&fixture);
    fixture.call_for_agent("REACTIVATE_AGENT", json!({}));
    wait_for("the agent to stop draining", || fixture.executors().is_empty() && !agent_is_draining(&fixture));

    machine.step("with mark_gone, a task ends only when its pod has stopped");
    let _scheduler = fixture.start_scheduler(&[]);
    fixture.create_pod("slow", json!({"terminationGracePeriodSeconds": 600, "containers": [{"sh": STOPS_WHEN_TOLD}]}));
    let slow = fixture.wait_until_running("slow");
    fixture.call_for_agent("DRAIN_AGENT", json!({"mark_gone": true}));
    let task = wait_for("the task to say that it is stopping", || {
        let task = task_of("slow").unwrap();
        let is_unhealthy = task["statuses"].as_array().unwrap().last().unwrap()["healthy"] == false;
        let is_stopping = fs::exists(format!("/proc/{}/root/stopping", slow.pid)).unwrap();
        (is_stopping && (is_unhealthy || task["state"] != "TASK_RUNNING")).then_some(task)
    });
    assert_eq!(task["state"], "TASK_RUNNING");
    fs::write(format!("/proc/{}/root/end", slow.pid), "").unwrap();
    wait_for("the task's end", || task_of("slow").unwrap()["state"] == "TASK_GONE_BY_OPERATOR");
    fixture.plane.wait_until_gone(NODE);
}

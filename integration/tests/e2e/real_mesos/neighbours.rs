//! Another framework on the same agent, `mesos-execute`, is never harmed.

use mesolet_integration::*;
use serde_json::{Value, json};

use crate::mesos_settings::fixture::{Fixture, NODE};

/// Starts a framework with one task, and returns when that runs. A launch that the agent drops ends the framework.
fn start_neighbour(fixture: &Fixture, name: &str) -> Process {
    let mut execute = fixture.machine.real_mesos().execute();
    execute.args([&format!("--master={}", fixture.mesos.master()), &format!("--name={name}"), "--checkpoint"]);
    let neighbour = fixture.machine.spawn(execute.args(["--command=exec sleep 3600", "--resources=cpus:0.5;mem:128"]));
    neighbour.wait_for_stdout("TASK_RUNNING");
    neighbour
}

#[track_caller]
fn assert_unharmed(fixture: &Fixture, neighbour: &Process, name: &str) {
    let states =
        Vec::from_iter(fixture.mesos.tasks().into_iter().filter(|it| it["name"] == name).map(|it| it["state"].clone()));
    assert!(states == ["TASK_RUNNING"] && neighbour.is_running(), "{states:?}\n{}", neighbour.stdout());
}

#[test]
#[ignore = "make test-real-mesos"]
fn another_framework_is_unharmed_by_a_restart_a_maintenance_window_and_a_drain() {
    let machine = Machine::start(Runtime::Cri);
    let fixture = Fixture::start(&machine, &[], &["--container-ports-isolated-range=[1-32767]"]);
    let scheduler = fixture.start_scheduler(&[]);
    let run_pod = |name| {
        fixture.create_pod(name, json!({"containers": [{}]}));
        fixture.wait_until_running(name)
    };
    let first = run_pod("first");
    // A pod that can never fit keeps the scheduler asking for offers.
    fixture.create_pod("huge", json!({"containers": [{"resources": {"requests": {"cpu": "64"}}}]}));
    scheduler.wait_for_stderr("needs 64 cpus");
    let neighbour = start_neighbour(&fixture, "before");

    machine.step("the agent restarts");
    fixture.mesos.kill_agent();
    fixture.mesos.start_agent();
    wait_for("the agent to rejoin", || fixture.agent()["reregistered_time"].is_object());
    run_pod("second");
    assert_eq!(fixture.wait_until_running("first"), first);
    assert_unharmed(&fixture, &neighbour, "before");

    machine.step("a maintenance window comes and goes");
    fixture.schedule_maintenance(Some(0));
    ["pod/first", "pod/second"].iter().for_each(|pod| fixture.plane.wait_until_gone(pod));
    fixture.schedule_maintenance(None);
    fixture.plane.wait_for_field(NODE, "/spec/unschedulable", Value::Null);
    run_pod("third");
    assert_unharmed(&fixture, &neighbour, "before");

    machine.step("the first launch after a drain and reactivation runs");
    fixture.call_for_agent("DRAIN_AGENT", json!({}));
    neighbour.wait_for_stdout("REASON_AGENT_DRAINING");
    neighbour.wait();
    wait_for("the master to say DRAINED", || fixture.agent()["drain_info"]["state"] == "DRAINED");
    let is_mesolet = |id: &Value| id["value"].as_str().unwrap().starts_with("mesolet");
    assert!(!fixture.executors().iter().any(is_mesolet));
    // Mesos's command executor lingers for a moment, and keeps the agent draining until the agent has reaped it.
    wait_for("the agent to remove the neighbour", || {
        let answer = machine.call_mesos(fixture.mesos.agent(), &json!({"type": "GET_FRAMEWORKS"}));
        let mut frameworks = answer["get_frameworks"]["frameworks"].as_array().into_iter().flatten();
        frameworks.all(|it| it["framework_info"]["name"] == "mesolet")
    });
    fixture.call_for_agent("REACTIVATE_AGENT", json!({}));
    let neighbour = start_neighbour(&fixture, "after");
    run_pod("fourth");
    assert_unharmed(&fixture, &neighbour, "after");
}

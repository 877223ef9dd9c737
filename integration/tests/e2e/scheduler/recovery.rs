//! The scheduler, the master and the agent go away.

use mesolet_integration::*;
use serde_json::json;

use super::{Scheduler, command, executors, once, sleeper, states};

on_both_runtimes!(a_killed_scheduler_takes_its_tasks_back_and_catches_up);

fn a_killed_scheduler_takes_its_tasks_back_and_catches_up(machine: &Machine) {
    let mesos = machine.start_mesos(&[]);
    let scheduler = Scheduler::start(machine, &mesos, &[]);
    for name in ["kept", "dropped", "broken"] {
        scheduler.add(name, sleeper());
    }
    scheduler.add("done", once("true"));
    scheduler.add("late", once("until [ -e /end ]; do sleep 0.1; done; exit 4"));
    let [kept, ..] = ["kept", "dropped", "broken", "late"].map(|name| scheduler.running(name));
    scheduler.wait_for("done", "/state", "succeeded");
    let containers = || ["kept", "broken"].map(|name| machine.wait_for_container(name, "main"));
    let before = containers();

    scheduler.process.signal(Signal::SIGKILL);
    scheduler.process.wait();
    scheduler.remove("dropped");
    scheduler.add("new", sleeper());
    machine.write("pods/broken.yaml", "kind: Pod\nspec: [half");
    machine.exec(&machine.wait_for_container("late", "main"), "touch /end");
    wait_for("the task to end unheard", || states(&mesos, "late") == ["TASK_FAILED"]);

    // Another flag makes another ExecutorInfo, which Mesos would refuse for the running executor.
    let scheduler = Scheduler::start(machine, &mesos, &["--executor-suicide-timeout", "1h"]);
    assert_eq!(scheduler.running("new")["task"]["executor"], kept["task"]["executor"]);
    assert_eq!(scheduler.running("kept")["task"]["id"], kept["task"]["id"]);
    assert!(scheduler.wait_for("late", "/state", "failed")["ended"].as_str().unwrap().contains("code 4"));
    wait_for("the dropped pod to end", || states(&mesos, "dropped") == ["TASK_KILLED"]);
    assert_eq!(scheduler.pod("done")["state"], "succeeded");
    assert_eq!(containers(), before);
    assert_eq!((mesos.tasks().len(), executors(&mesos).len()), (6, 1));
}

#[test]
#[ignore = "make test-long"]
fn pods_outlive_the_master_and_a_pod_whose_executor_dies_runs_again_if_it_may() {
    let machine = Machine::start(Runtime::Docker);
    let pings = ["--agent-ping-timeout", "1secs", "--max-agent-ping-timeouts", "5"];
    let mesos = machine.start_mesos_with(&pings, &[]);
    let scheduler = Scheduler::start(&machine, &mesos, &[]);
    scheduler.add("web", sleeper());
    scheduler.add("job", once("sleep 3600"));
    let [web, _] = ["web", "job"].map(|name| scheduler.running(name));
    let container = machine.wait_for_container("web", "main");

    mesos.kill_master();
    scheduler.add("after", sleeper());
    mesos.start_master();
    assert_eq!(scheduler.running("after")["task"]["executor"], web["task"]["executor"]);
    assert_eq!(machine.wait_for_container("web", "main"), container);

    let is_supervisor = |it: &Running| it.has_arg("executor") && !it.args.iter().any(|arg| arg.starts_with("--role"));
    machine.processes().into_iter().find(is_supervisor).unwrap().signal(Signal::SIGKILL);
    assert_ne!(scheduler.running_anew("web", &web)["task"]["executor"], web["task"]["executor"]);
    scheduler.wait_for("job", "/state", "failed");
    assert_eq!(states(&mesos, "job"), ["TASK_FAILED"]);
}

#[test]
#[ignore = "make test-long"]
fn a_pod_on_an_unreachable_agent_is_not_replaced_until_its_task_has_ended() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos_with(&["--agent-ping-timeout", "500ms", "--max-agent-ping-timeouts", "4"], &[]);
    let scheduler = Scheduler::start(&machine, &mesos, &[]);
    scheduler.add("web", sleeper());
    let first = scheduler.running("web");
    for direction in ["from", "to"] {
        mesos.add_fault(mesos.master(), &json!({"peer": "agent", "direction": direction, "action": "drop"}));
    }
    scheduler.wait_for("web", "/task/state", "TASK_UNREACHABLE");

    scheduler.add("web", json!({"containers": [{"sh": "sleep 7200"}]}));
    let state = wait_for("the kill", || Some(scheduler.state()).filter(|state| state["tasks"][0]["killing"] == true));
    assert_eq!(state["pods"], json!([]));
    mesos.clear_faults(mesos.master());
    scheduler.running_anew("web", &first);
    assert_eq!(states(&mesos, "web"), ["TASK_RUNNING", "TASK_KILLED"]);
}

#[test]
fn a_framework_that_was_torn_down_is_reported_and_not_replaced() {
    let machine = Machine::without_runtime();
    let mesos = machine.start_mesos(&[]);
    let scheduler = Scheduler::start(&machine, &mesos, &[]);
    let id = scheduler.state()["framework"].take();
    scheduler.process.signal(Signal::SIGTERM);
    scheduler.process.wait().success();
    mesos.call(&json!({"type": "TEARDOWN", "teardown": {"framework_id": {"value": id}}}));
    let output = machine.output(&mut command(&machine, mesos.master(), &[])).expect_code(1);
    assert!(output.stderr.contains("has been removed") && output.stderr.contains("state/journal.json"), "{output}");
}

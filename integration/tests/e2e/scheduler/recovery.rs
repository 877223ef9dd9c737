//! Recovery from the loss of the scheduler, the master or the agent.

use mesolet_integration::*;
use serde_json::json;

use super::{Scheduler, command, executors, once, sleeper, states};

on_both_runtimes!(a_restarted_scheduler_recovers_its_tasks);

fn a_restarted_scheduler_recovers_its_tasks(machine: &Machine) {
    let mesos = machine.start_mesos(&[]);
    let scheduler = Scheduler::start(machine, &mesos, &[]);
    for name in ["kept", "dropped", "broken"] {
        scheduler.add(name, sleeper());
    }
    scheduler.add("done", once("true"));
    scheduler.add("late", once("until [ -e /end ]; do sleep 0.1; done; exit 4"));
    let [kept, ..] = ["kept", "dropped", "broken", "late"].map(|name| scheduler.wait_until_running(name));
    scheduler.wait_for("done", "/state", "succeeded");
    let containers = || ["kept", "broken"].map(|name| machine.wait_for_container(name, "main"));
    let before = containers();

    scheduler.process.signal(Signal::SIGKILL);
    scheduler.process.wait();
    scheduler.remove("dropped");
    scheduler.add("new", sleeper());
    machine.write("pods/broken.yaml", "kind: Pod\nspec: [half");
    machine.exec(&machine.wait_for_container("late", "main"), "touch /end");
    wait_for("the task to end while no scheduler runs", || states(&mesos, "late") == ["TASK_FAILED"]);

    // Another flag makes another ExecutorInfo, which Mesos would refuse for the running executor.
    let scheduler = Scheduler::start(machine, &mesos, &["--executor-suicide-timeout", "1h"]);
    let new = scheduler.wait_until_running("new");
    machine.check("a new pod uses the running executor", || {
        assert_eq!(new["task"]["executor"], kept["task"]["executor"]);
    });
    machine.check("a running pod keeps its task", || {
        assert_eq!(scheduler.wait_until_running("kept")["task"]["id"], kept["task"]["id"]);
    });
    machine.check("an exit while no scheduler ran is reported", || {
        assert!(scheduler.wait_for("late", "/state", "failed")["ended"].as_str().unwrap().contains("code 4"));
    });
    machine.check("a pod whose manifest was removed is killed", || {
        wait_for("the dropped pod to end", || states(&mesos, "dropped") == ["TASK_KILLED"]);
    });
    machine.check("a finished pod stays finished", || {
        assert_eq!(scheduler.pod("done")["state"], "succeeded");
    });
    machine.check("no container restarts, even that of a broken manifest", || {
        assert_eq!(containers(), before);
    });
    machine.check("no task or executor is duplicated", || {
        assert_eq!((mesos.tasks().len(), executors(&mesos).len()), (6, 1));
    });
}

#[test]
#[ignore = "make test-long"]
fn pods_survive_the_loss_of_the_master_or_the_executor() {
    let machine = Machine::start(Runtime::Docker);
    let pings = ["--agent-ping-timeout", "1secs", "--max-agent-ping-timeouts", "5"];
    let mesos = machine.start_mesos_with(&pings, &[]);
    let scheduler = Scheduler::start(&machine, &mesos, &[]);
    scheduler.add("web", sleeper());
    scheduler.add("job", once("sleep 3600"));
    let [web, _] = ["web", "job"].map(|name| scheduler.wait_until_running(name));
    let container = machine.wait_for_container("web", "main");

    machine.step("pods outlive a restart of the master");
    mesos.kill_master();
    scheduler.add("after", sleeper());
    mesos.start_master();
    assert_eq!(scheduler.wait_until_running("after")["task"]["executor"], web["task"]["executor"]);
    assert_eq!(machine.wait_for_container("web", "main"), container);

    machine.step("after the executor dies, a pod runs again only if its restart policy allows");
    machine.processes().into_iter().find(ProcessInfo::is_supervisor).unwrap().signal(Signal::SIGKILL);
    assert_ne!(scheduler.wait_until_replaced("web", &web)["task"]["executor"], web["task"]["executor"]);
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
    let first = scheduler.wait_until_running("web");
    for direction in ["from", "to"] {
        mesos.add_fault(mesos.master(), &json!({"peer": "agent", "direction": direction, "action": "drop"}));
    }
    scheduler.wait_for("web", "/task/state", "TASK_UNREACHABLE");

    scheduler.add("web", json!({"containers": [{"sh": "sleep 7200"}]}));
    let state = wait_for("the kill", || Some(scheduler.state()).filter(|state| state["tasks"][0]["killing"] == true));
    assert_eq!(state["pods"], json!([]));
    mesos.clear_faults(mesos.master());
    scheduler.wait_until_replaced("web", &first);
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

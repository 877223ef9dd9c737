//! What becomes of pods when one of the executor's processes, or the agent, is killed.

use mesolet_integration::{Machine, Runtime, Signal, on_both_runtimes, wait_for};
use mesolet_proto::v1::TaskState::{TaskFailed, TaskFinished, TaskRunning, TaskStarting};
use serde_json::{Value, json};

use super::framework::Framework;
use super::{process, root, running, supervisor};

/// Prints a line, and another and exits with `code` once `/go` exists. It has a mount for the warden to remove.
fn waiting(code: i32) -> Value {
    let script = format!("echo before; until [ -e /go ]; do sleep 0.05; done; echo after; exit {code}");
    json!({
        "restartPolicy": "Never",
        "containers": [{"sh": script, "volumeMounts": [{"name": "memory", "mountPath": "/memory"}]}],
        "volumes": [{"name": "memory", "emptyDir": {"medium": "Memory"}}],
    })
}

fn release(machine: &Machine, pod: &str) {
    let container = machine.wait_for_container(pod, "main");
    std::fs::write(format!("/proc/{}/root/go", container.pid), "").unwrap();
    wait_for("the container to exit", || !running(machine, pod).contains(&container.id));
}

fn pods_outlive_the_child_and_the_warden_but_not_the_supervisor(machine: &Machine) {
    let mesos = machine.start_mesos(&[]);
    let mut framework = Framework::new(machine, &mesos, &[]);
    let (steady, brief) = (framework.launch("steady", waiting(0)), framework.launch("brief", waiting(7)));
    for task in [&steady, &brief] {
        framework.wait_for(task, TaskRunning);
        wait_for("the first line", || framework.output(task) == "before\n");
    }
    let containers = running(machine, "steady");

    let child = process(machine, "child", None);
    child.signal(Signal::SIGSTOP);
    release(machine, "brief");
    child.signal(Signal::SIGKILL);
    assert_eq!(framework.wait_for(&brief, TaskFailed).message, "container main exited with code 7 (Error)");
    assert_eq!(framework.output(&brief), "before\nafter\n<end>");

    let warden = process(machine, "warden", None);
    warden.signal(Signal::SIGKILL);
    process(machine, "warden", Some(&warden));
    assert_eq!((running(machine, "steady"), framework.output(&steady)), (containers, "before\n".to_owned()));
    assert_eq!(framework.states(&steady), [TaskStarting, TaskRunning]);

    supervisor(machine).signal(Signal::SIGKILL);
    framework.wait_for(&steady, TaskFailed);
    machine.assert_clean();
}

on_both_runtimes!(pods_outlive_the_child_and_the_warden_but_not_the_supervisor);

#[test]
fn the_next_executor_waits_for_a_slow_warden_which_leaves_its_pods_alone() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&[]);
    let mut framework = Framework::new(&machine, &mesos, &[]);
    let old = framework.launch("old", waiting(0));
    framework.wait_for(&old, TaskRunning);
    let (warden, first) = (process(&machine, "warden", None), supervisor(&machine));
    // The warden keeps the lock while it waits for the runtime.
    machine.freeze_daemon();
    first.signal(Signal::SIGKILL);
    framework.wait_for(&old, TaskFailed);

    framework.forget_executor();
    let new = framework.launch("new", waiting(0));
    wait_for("the next supervisor", || machine.processes().iter().any(|it| it.args == first.args));
    assert_eq!(framework.states(&new), []);
    machine.thaw_daemon();
    framework.wait_for(&new, TaskRunning);
    assert!(machine.processes().iter().all(|it| it.pid != warden.pid) && running(&machine, "old").is_empty());
    release(&machine, "new");
    framework.wait_for(&new, TaskFinished);
}

#[test]
fn a_frozen_warden_is_replaced_and_one_that_is_frozen_when_the_supervisor_dies_still_kills_the_pods() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&[]);
    let mut framework = Framework::new(&machine, &mesos, &["--hang-timeout=4s"]);
    let task = framework.launch("steady", waiting(0));
    framework.wait_for(&task, TaskRunning);
    let (containers, frozen) = (running(&machine, "steady"), process(&machine, "warden", None));
    frozen.signal(Signal::SIGSTOP);
    wait_for("the frozen warden to be gone", || machine.processes().iter().all(|it| it.pid != frozen.pid));
    let log = std::fs::read_to_string(framework.sandbox(&task).join("stderr")).unwrap();
    assert!(log.contains("the warden has been silent"), "{log}");
    assert_eq!(running(&machine, "steady"), containers);

    let (warden, supervisor) = (process(&machine, "warden", Some(&frozen)), supervisor(&machine));
    // Frozen first, the supervisor cannot notice this one.
    supervisor.signal(Signal::SIGSTOP);
    warden.signal(Signal::SIGSTOP);
    supervisor.signal(Signal::SIGKILL);
    framework.wait_for(&task, TaskFailed);
    machine.assert_clean();
}

#[test]
fn a_child_that_hangs_is_replaced_and_a_crash_loop_ends_the_tasks_with_the_reason() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&[]);
    let mut framework = Framework::new(&machine, &mesos, &["--hang-timeout=4s"]);
    let task = framework.launch("steady", waiting(0));
    framework.wait_for(&task, TaskRunning);
    let containers = running(&machine, "steady");
    let mut child = process(&machine, "child", None);
    child.signal(Signal::SIGSTOP);
    for _ in 0..5 {
        child = process(&machine, "child", Some(&child));
        assert_eq!(running(&machine, "steady"), containers);
        child.signal(Signal::SIGKILL);
    }
    let message = framework.wait_for(&task, TaskFailed).message;
    assert!(message.contains("crashed 6 times within a minute, at last with SIGKILL"), "{message}");
    assert_eq!(machine.containers().len(), 0);
    machine.assert_clean();
}

#[test]
fn a_torn_checkpoint_costs_nothing_and_with_its_copy_torn_too_only_its_own_task() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&[]);
    let mut framework = Framework::new(&machine, &mesos, &[]);
    let mut spec = waiting(0);
    spec["terminationGracePeriodSeconds"] = json!(1);
    let [steady, lost] = ["steady", "lost"].map(|name| framework.launch(name, spec.clone()));
    [&steady, &lost].into_iter().for_each(|task| drop(framework.wait_for(task, TaskRunning)));
    let (containers, child) = (running(&machine, "steady"), process(&machine, "child", None));
    child.signal(Signal::SIGSTOP);
    let once = [format!("tasks/{steady}"), format!("pods/{steady}"), "../node.json".to_owned()];
    let twice = [format!("pods/{lost}"), "node".to_owned()].map(|name| [format!("spare/{name}"), name]);
    for name in once.iter().chain(twice.as_flattened()) {
        std::fs::write(root(&machine).join("executor").join(name), "{").unwrap();
    }
    child.signal(Signal::SIGKILL);
    assert!(framework.wait_for(&lost, TaskFailed).message.contains("checkpoint of this task was damaged"));
    assert_eq!((running(&machine, "lost"), running(&machine, "steady")), (vec![], containers));
    release(&machine, "steady");
    framework.wait_for(&steady, TaskFinished);
    assert_eq!(framework.states(&steady), [TaskStarting, TaskRunning, TaskFinished]);
}

#[test]
fn an_agent_that_is_back_in_time_finds_the_same_containers_and_misses_no_status() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&[]);
    let mut framework = Framework::new(&machine, &mesos, &[]);
    let (steady, brief) = (framework.launch("steady", waiting(0)), framework.launch("brief", waiting(7)));
    framework.wait_for(&steady, TaskRunning);
    framework.wait_for(&brief, TaskRunning);
    let containers = running(&machine, "steady");

    mesos.kill_agent();
    release(&machine, "brief");
    wait_for("the pod to be removed", || machine.containers().iter().all(|it| it.pod != "brief"));
    // The status that waits must survive this too.
    let child = process(&machine, "child", None);
    child.signal(Signal::SIGKILL);
    process(&machine, "child", Some(&child));
    mesos.start_agent();

    assert_eq!(framework.wait_for(&brief, TaskFailed).summary.unwrap().first_failure().unwrap().1, 7);
    assert_eq!(running(&machine, "steady"), containers);
    release(&machine, "steady");
    framework.wait_for(&steady, TaskFinished);
    assert_eq!(framework.states(&steady), [TaskStarting, TaskRunning, TaskFinished]);
}

#[test]
fn with_the_agent_gone_past_the_timeout_pods_stop_gracefully_and_the_executor_exits() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&["--recovery-timeout=1secs"]);
    let mut framework = Framework::new(&machine, &mesos, &[]);
    let script = "trap 'echo stopped; exit' TERM; echo ready; sleep 3600 & wait";
    let task =
        framework.launch("polite", json!({"terminationGracePeriodSeconds": 600, "containers": [{"sh": script}]}));
    framework.wait_for(&task, TaskRunning);
    wait_for("the trap", || framework.output(&task) == "ready\n");
    mesos.kill_agent();
    machine.assert_clean();
    assert_eq!(framework.output(&task), "ready\nstopped\n<end>");
}

//! What becomes of pods when one of the executor's processes, or the agent, is killed.

use mesolet_integration::{Machine, Runtime, Signal, on_both_runtimes, wait_for};
use mesolet_proto::v1::TaskState::{TaskFailed, TaskFinished, TaskRunning, TaskStarting};
use serde_json::{Value, json};

use super::framework::Framework;
use super::{process, root, running, supervisor};

/// A pod that prints a line, waits for `/go`, prints another, and exits with `code`. It has a mount, for the warden to
/// remove.
fn waiting(code: i32) -> Value {
    let script = format!("echo before; until [ -e /go ]; do sleep 0.05; done; echo after; exit {code}");
    json!({
        "restartPolicy": "Never",
        "containers": [{"sh": script, "volumeMounts": [{"name": "memory", "mountPath": "/memory"}]}],
        "volumes": [{"name": "memory", "emptyDir": {"medium": "Memory"}}],
    })
}

fn let_exit(machine: &Machine, pod: &str) {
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

    machine.step("a new child reports an exit that the killed one missed");
    let child = process(machine, "child", None);
    child.signal(Signal::SIGSTOP);
    let_exit(machine, "brief");
    child.signal(Signal::SIGKILL);
    assert_eq!(framework.wait_for(&brief, TaskFailed).message, "container main exited with code 7 (Error)");
    assert_eq!(framework.output(&brief), "before\nafter\n<end>");

    machine.step("a killed warden is replaced, and the pods keep running");
    let warden = process(machine, "warden", None);
    warden.signal(Signal::SIGKILL);
    process(machine, "warden", Some(&warden));
    assert_eq!((running(machine, "steady"), framework.output(&steady)), (containers, "before\n".to_owned()));
    assert_eq!(framework.states(&steady), [TaskStarting, TaskRunning]);

    machine.step("a killed supervisor takes its pods with it");
    supervisor(machine).signal(Signal::SIGKILL);
    framework.wait_for(&steady, TaskFailed);
    machine.assert_clean();
}

on_both_runtimes!(pods_outlive_the_child_and_the_warden_but_not_the_supervisor);

#[test]
fn the_next_executor_waits_until_a_slow_warden_has_finished() {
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
    let_exit(&machine, "new");
    framework.wait_for(&new, TaskFinished);
}

#[test]
fn a_frozen_warden_does_not_let_pods_outlive_the_supervisor() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&[]);
    let mut framework = Framework::new(&machine, &mesos, &["--hang-timeout=4s"]);
    let task = framework.launch("steady", waiting(0));
    framework.wait_for(&task, TaskRunning);
    let (containers, frozen) = (running(&machine, "steady"), process(&machine, "warden", None));
    machine.step("a frozen warden is replaced");
    frozen.signal(Signal::SIGSTOP);
    wait_for("the frozen warden to be gone", || machine.processes().iter().all(|it| it.pid != frozen.pid));
    let log = std::fs::read_to_string(framework.sandbox(&task).join("stderr")).unwrap();
    assert!(log.contains("the warden has been silent"), "{log}");
    assert_eq!(running(&machine, "steady"), containers);

    machine.step("a warden that is frozen when the supervisor dies still removes the pods");
    let (warden, supervisor) = (process(&machine, "warden", Some(&frozen)), supervisor(&machine));
    // Freeze the supervisor first, so that it cannot replace this warden.
    supervisor.signal(Signal::SIGSTOP);
    warden.signal(Signal::SIGSTOP);
    supervisor.signal(Signal::SIGKILL);
    framework.wait_for(&task, TaskFailed);
    machine.assert_clean();
}

#[test]
fn a_hung_or_crashed_child_is_replaced_until_it_is_in_a_crash_loop() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&[]);
    let mut framework = Framework::new(&machine, &mesos, &["--hang-timeout=4s"]);
    let task = framework.launch("steady", waiting(0));
    framework.wait_for(&task, TaskRunning);
    let containers = running(&machine, "steady");
    let mut child = process(&machine, "child", None);
    machine.step("a hung child and five killed ones are replaced, and the pod keeps running");
    child.signal(Signal::SIGSTOP);
    for _ in 0..5 {
        child = process(&machine, "child", Some(&child));
        assert_eq!(running(&machine, "steady"), containers);
        child.signal(Signal::SIGKILL);
    }
    machine.step("the crash loop fails the task with the reason");
    let message = framework.wait_for(&task, TaskFailed).message;
    assert!(message.contains("crashed 6 times within a minute, at last with SIGKILL"), "{message}");
    assert_eq!(machine.containers().len(), 0);
    machine.assert_clean();
}

#[test]
fn a_corrupt_checkpoint_fails_its_task_only_if_the_spare_copy_is_corrupt_too() {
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
    let_exit(&machine, "steady");
    framework.wait_for(&steady, TaskFinished);
    assert_eq!(framework.states(&steady), [TaskStarting, TaskRunning, TaskFinished]);
}

#[test]
fn an_agent_restart_loses_no_container_and_no_status_update() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&[]);
    let mut framework = Framework::new(&machine, &mesos, &[]);
    let (steady, brief) = (framework.launch("steady", waiting(0)), framework.launch("brief", waiting(7)));
    framework.wait_for(&steady, TaskRunning);
    framework.wait_for(&brief, TaskRunning);
    let containers = running(&machine, "steady");

    mesos.kill_agent();
    let_exit(&machine, "brief");
    wait_for("the pod to be removed", || machine.containers().iter().all(|it| it.pod != "brief"));
    // The unacknowledged status update must survive a crash of the child too.
    let child = process(&machine, "child", None);
    child.signal(Signal::SIGKILL);
    process(&machine, "child", Some(&child));
    mesos.start_agent();

    assert_eq!(framework.wait_for(&brief, TaskFailed).summary.unwrap().first_failure().unwrap().1, 7);
    assert_eq!(running(&machine, "steady"), containers);
    let_exit(&machine, "steady");
    framework.wait_for(&steady, TaskFinished);
    assert_eq!(framework.states(&steady), [TaskStarting, TaskRunning, TaskFinished]);
}

#[test]
fn pods_stop_gracefully_when_the_agent_misses_the_recovery_timeout() {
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

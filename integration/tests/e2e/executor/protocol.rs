//! The executor's side of the API, call by call.

use std::fs;

use mesolet_contract::{SecretPolicy, task_info};
use mesolet_integration::{Machine, Runtime, wait_for};
use mesolet_proto::v1::TaskState::{TaskKilled, TaskRunning, TaskStarting};
use mesolet_proto::v1::{ExecutorInfo, TaskInfo};
use serde_json::json;

use super::agent::ScriptedAgent;
use super::{envelope, root, running};

#[test]
fn the_executor_follows_the_executor_api() {
    let machine = Machine::start(Runtime::Docker);
    let marker = machine.write("shutdown", "").canonicalize().unwrap();
    let mut command = machine.command("sh");
    // In a mount namespace of its own, as under Mesos's filesystem/linux isolator.
    command
        .args(["-c", r#"exec unshare --mount "$0" executor --shutdown-fd=9 --temporary-root --root-dir="$1" 9<"$2""#]);
    command.arg(machine.binary()).arg(root(&machine)).arg(&marker);
    let mut agent = ScriptedAgent::new(&machine, &mut command);
    let executor = machine.spawn(command);
    let holders = || {
        let descriptors = |pid| fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        let holds = |pid: &i32| descriptors(*pid).any(|fd| fs::read_link(fd.path()).is_ok_and(|file| file == marker));
        machine.processes().iter().map(|process| process.pid).filter(holds).collect::<Vec<_>>()
    };
    assert_eq!(agent.subscribe(), <_>::default());

    machine.step("a launch is reported, and an update that the agent refuses is sent again");
    // As process 1, the container's program ignores SIGTERM, and so uses its whole grace period.
    let main = json!({"volumeMounts": [{"name": "memory", "mountPath": "/memory"}]});
    let volumes = [json!({"name": "memory", "emptyDir": {"medium": "Memory"}})];
    let (id, pod) =
        envelope("slow", json!({"terminationGracePeriodSeconds": 500, "containers": [main], "volumes": volumes}), "");
    let task = task_info(
        &id,
        id.name(),
        pod.encode(SecretPolicy::Refuse).unwrap(),
        "a".into(),
        ExecutorInfo::default(),
        vec![],
    );
    let launch = json!({"type": "LAUNCH", "launch": {"task": TaskInfo { executor: None, ..task }}});
    agent.send(launch.clone());
    let starting = agent.update(503);
    assert_eq!((starting.state(), starting.executor_id.clone()), (TaskStarting, Some("e".into())));
    assert_eq!(agent.update(202), starting);
    let run = agent.update(202);
    assert_eq!((run.state(), run.healthy), (TaskRunning, Some(true)));
    let containers = running(&machine, "slow");
    machine.exec(&machine.wait_for_container("slow", "main"), "grep ' /memory tmpfs' /proc/mounts").success();

    machine.step("a new subscription lists what is unacknowledged");
    let listed = agent.subscribe();
    assert_eq!(Vec::from_iter(listed.unacknowledged_tasks.into_iter().map(|task| task.task_id)), [id.to_mesos()]);
    assert_eq!(Vec::from_iter(listed.unacknowledged_updates.iter().map(|update| &update.status)), [&starting, &run]);
    agent.acknowledge(&starting);
    agent.acknowledge(&run);

    machine.step("a repeated launch is ignored, and a kill of an unknown task is answered");
    agent.send(launch);
    agent.send(json!({"type": "KILL", "kill": {"task_id": {"value": "unknown"}}}));
    let answer = agent.acknowledged_update();
    assert_eq!((answer.task_id.as_str(), answer.state()), ("unknown", TaskKilled));
    assert_eq!(agent.subscribe(), <_>::default());

    machine.step("the shutdown descriptor closes before the pods stop");
    assert_eq!(holders(), [executor.pid()]);
    agent.send(json!({"type": "SHUTDOWN"}));
    let stopping = agent.acknowledged_update();
    assert_eq!((stopping.state(), stopping.healthy), (TaskRunning, Some(false)));
    wait_for("the descriptor to close", || holders().is_empty());
    assert_eq!(running(&machine, "slow"), containers);

    machine.step("a kill policy shortens the grace period, and the executor exits");
    let policy = json!({"grace_period": {"nanoseconds": 0}});
    agent.send(json!({"type": "KILL", "kill": {"task_id": id.to_mesos(), "kill_policy": policy}}));
    assert_eq!((agent.acknowledged_update().state(), running(&machine, "slow")), (TaskKilled, vec![]));
    executor.wait().success();
    machine.assert_clean();
}

#[test]
fn an_executor_started_by_hand_says_that_an_agent_must_start_it() {
    let machine = Machine::without_runtime();
    let output = machine.output(machine.mesolet(&["executor"])).expect_code(1);
    assert!(output.stderr.contains("MESOS_FRAMEWORK_ID is not set: a Mesos agent starts the executor"), "{output}");
}

//! The sweep task, which cleans up a node whose warden died with its executor and which gets no new pod.

use std::fs;

use mesolet_integration::*;
use serde_json::json;

use super::{Scheduler, executors, once};

/// Starts a scheduler with one running pod, which has a mount and is never restarted.
fn start_with_pod<'m>(machine: &'m Machine, mesos: &Mesos) -> Scheduler<'m> {
    let scheduler = Scheduler::start(machine, mesos, &[]);
    let mut spec = once("sleep 3600");
    spec["containers"][0]["volumeMounts"] = json!([{"name": "memory", "mountPath": "/memory"}]);
    spec["volumes"] = json!([{"name": "memory", "emptyDir": {"medium": "Memory"}}]);
    scheduler.add("job", spec);
    scheduler.wait_until_running("job");
    scheduler
}

/// Kills the supervisor, the child and the warden. All are stopped first, so that none sees another die.
fn kill_whole_executor(machine: &Machine) {
    let three = Vec::from_iter(machine.processes().into_iter().filter(|it| it.has_arg("executor")));
    let (others, supervisor): (Vec<_>, Vec<_>) =
        three.iter().partition(|it| it.args.iter().any(|arg| arg.starts_with("--role")));
    assert_eq!((others.len(), supervisor.len()), (2, 1));
    supervisor.iter().chain(&others).for_each(|it| it.signal(Signal::SIGSTOP));
    others.iter().chain(&supervisor).for_each(|it| it.signal(Signal::SIGKILL));
}

fn assert_swept(machine: &Machine, mesos: &Mesos) {
    wait_for("the sweep", || {
        let tasks = mesos.tasks();
        let done = tasks.iter().any(|task| task["name"] == "mesolet-sweep" && task["state"] == "TASK_FINISHED");
        if done { Ok(()) } else { Err(json!(tasks).to_string()) }
    });
    assert_eq!(machine.containers(), []);
    machine.assert_clean();
    for folder in ["/var/lib/kubelet/pods", "/var/lib/kubelet/executor", "/var/log/pods", "/var/log/containers"] {
        assert_eq!(fs::read_dir(folder).into_iter().flatten().count(), 0, "{folder}");
    }
}

#[test]
fn the_next_scheduler_sweeps_a_node_whose_whole_executor_died() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&[]);
    drop(start_with_pod(&machine, &mesos));
    kill_whole_executor(&machine);
    wait_for("Mesos to notice", || executors(&mesos).is_empty());
    assert_eq!(machine.containers().iter().filter(|it| it.running).count(), 2);
    let scheduler = Scheduler::start(&machine, &mesos, &[]);
    assert_swept(&machine, &mesos);
    scheduler.wait_for("job", "/state", "failed");
}

/// Kills the processes as a reboot would. Mounts and cgroups stay, which leaves more to remove.
#[test]
#[ignore = "make test-long"]
fn a_rebooted_machine_is_swept_under_its_old_agent_id_or_a_new_one() {
    for new_id in [false, true] {
        let machine = Machine::start(Runtime::Cri);
        let mesos = machine.start_mesos(&[]);
        let _scheduler = start_with_pod(&machine, &mesos);
        mesos.kill_agent();
        kill_whole_executor(&machine);
        machine.containers().iter().filter(|it| !it.sandbox).for_each(|container| machine.kill(container));
        if new_id {
            mesolet_daemon::tree::remove(&machine.dir().join("agent")).unwrap();
        }
        mesos.start_agent();
        assert_swept(&machine, &mesos);
    }
}

//! No pod is known to crash the executor, and it has no switch for that. So the agent, and with it every executor, gets
//! a seccomp filter under which one system call is fatal: a call that only a volume in memory leads to.

use mesolet_integration::{Machine, Mesos, Runtime, Signal};
use mesolet_proto::v1::TaskState::{TaskFailed, TaskFinished, TaskRunning, TaskStarting};
use nix::libc;
use serde_json::{Value, json};

use crate::executor::framework::Framework;
use crate::executor::{root, running, supervisor};

fn start_mesos_that_crashes_at(machine: &Machine, call: libc::c_long) -> Mesos<'_> {
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, call as u32, 1),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_TRAP, 0),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    // The filter holds only for this thread and what it starts.
    let start = || {
        let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        #[allow(unsafe_code)]
        // SAFETY: the kernel copies the filter, which outlives the call.
        let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const filter) };
        assert_eq!(result, 0, "cannot set a seccomp filter: {}", std::io::Error::last_os_error());
        machine.start_mesos(&[])
    };
    std::thread::scope(|scope| scope.spawn(start).join()).unwrap()
}

fn with_volume_in_memory(script: &str) -> Value {
    json!({
        "restartPolicy": "Never",
        "containers": [{"sh": script, "volumeMounts": [{"name": "memory", "mountPath": "/memory"}]}],
        "volumes": [{"name": "memory", "emptyDir": {"medium": "Memory"}}],
    })
}

#[test]
fn pods_whose_start_crashes_the_child_fail_alone_however_many_crashes_they_add_up_to() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = start_mesos_that_crashes_at(&machine, libc::SYS_mount);
    let mut framework = Framework::new(&machine, &mesos, &[]);
    let steady = framework.launch("steady", json!({"containers": [{}]}));
    framework.wait_for(&steady, TaskRunning);
    let containers = running(&machine, "steady");
    for name in ["first", "second", "third"] {
        let task = framework.launch(name, with_volume_in_memory("true"));
        let message = framework.wait_for(&task, TaskFailed).message;
        assert!(message.ends_with("crashed 2 times while it handled this pod, at last with SIGSYS"), "{message}");
        assert_eq!(running(&machine, "steady"), containers, "{message}");
        assert!(!root(&machine).join(format!("pods/uid-{name}")).exists());
    }
    assert_eq!(framework.states(&steady), [TaskStarting, TaskRunning]);
}

#[test]
fn a_pod_whose_removal_crashes_fails_alone_and_does_not_stop_the_next_executor() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = start_mesos_that_crashes_at(&machine, libc::SYS_umount2);
    let mut framework = Framework::new(&machine, &mesos, &[]);
    let steady = framework.launch("steady", with_volume_in_memory("exec sleep 3600"));
    framework.wait_for(&steady, TaskRunning);
    let containers = running(&machine, "steady");
    let brief = framework.launch("brief", with_volume_in_memory("true"));
    let message = framework.wait_for(&brief, TaskFailed).message;
    assert!(message.contains("crashed 3 times while it handled this pod"), "{message}");
    assert_eq!(running(&machine, "steady"), containers);
    assert!(machine.containers().iter().all(|container| container.pod == "steady"));

    // What the other pod leaves crashes the warden, and then the next executor's child.
    supervisor(&machine).signal(Signal::SIGKILL);
    framework.wait_for(&steady, TaskFailed);
    framework.forget_executor();
    let next = framework.launch("next", json!({"restartPolicy": "Never", "containers": [{"sh": "echo ran"}]}));
    framework.wait_for(&next, TaskFinished);
    assert_eq!((framework.output(&next).as_str(), running(&machine, "steady")), ("ran\n<end>", vec![]));
}

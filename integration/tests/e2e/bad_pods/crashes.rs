//! Pods whose handling crashes or hangs the executor.
//!
//! No real pod is known to do that. So the agent, and with it every executor, gets a seccomp filter that makes one
//! system call fatal. Only a pod with a memory-backed volume makes the executor use that call.

use mesolet_contract::TaskId;
use mesolet_integration::{Machine, Mesos, Runtime, Signal};
use mesolet_proto::v1::TaskState::{TaskFailed, TaskFinished, TaskRunning, TaskStarting};
use nix::libc;
use serde_json::{Value, json};

use crate::executor::framework::Framework;
use crate::executor::{root, running, supervisor};
use crate::node;

pub(crate) const AT_START: libc::c_long = libc::SYS_mount;
const AT_REMOVAL: libc::c_long = libc::SYS_umount2;

pub(crate) fn start_mesos_that_crashes_at(machine: &Machine, call: libc::c_long) -> Mesos<'_> {
    start_filtered_mesos(machine, call, libc::SECCOMP_RET_TRAP, 0)
}

/// The call blocks on a seccomp notification, whose descriptor stays open and is never read.
fn start_mesos_that_hangs_at(machine: &Machine, call: libc::c_long) -> Mesos<'_> {
    start_filtered_mesos(machine, call, libc::SECCOMP_RET_USER_NOTIF, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)
}

fn start_filtered_mesos(machine: &Machine, call: libc::c_long, action: u32, flags: libc::c_ulong) -> Mesos<'_> {
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, call as u32, 1),
        step(libc::BPF_RET | libc::BPF_K, action, 0),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    // The filter holds only for this thread and what it starts.
    let start = || {
        let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        #[allow(unsafe_code)]
        // SAFETY: the kernel copies the filter, which outlives the call.
        let result =
            unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const filter) };
        assert!(result >= 0, "cannot set a seccomp filter: {}", std::io::Error::last_os_error());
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

/// Together the three pods cause enough crashes to count as a crash loop, which must not end the `steady` pod.
pub(crate) fn assert_three_pods_fail_alone(
    machine: &Machine,
    framework: &mut Framework<'_>,
    steady: &TaskId,
    cause: &str,
) {
    let containers = running(machine, "steady");
    for name in ["first", "second", "third"] {
        let task = framework.launch(name, with_volume_in_memory("true"));
        let message = framework.wait_for(&task, TaskFailed).message;
        assert!(message.ends_with(&format!("2 times while it handled this pod, at last with {cause}")), "{message}");
        assert_eq!(running(machine, "steady"), containers, "{message}");
        assert!(!root(machine).join(format!("pods/uid-{name}")).exists());
    }
    assert_eq!(framework.states(steady), [TaskStarting, TaskRunning]);
}

#[test]
fn pods_whose_start_crashes_the_child_fail_alone() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = start_mesos_that_crashes_at(&machine, AT_START);
    let mut framework = Framework::new(&machine, &mesos, &[]);
    let steady = framework.launch("steady", json!({"containers": [{}]}));
    framework.wait_for(&steady, TaskRunning);
    assert_three_pods_fail_alone(&machine, &mut framework, &steady, "SIGSYS");
}

#[test]
#[ignore = "make test-bad-pods"]
fn pods_whose_start_hangs_the_child_fail_alone() {
    let machine = Machine::start(Runtime::Cri);
    let mesos = start_mesos_that_hangs_at(&machine, AT_START);
    let mut framework = Framework::new(&machine, &mesos, &["--hang-timeout=4s"]);
    let steady = framework.launch("steady", json!({"containers": [{}]}));
    framework.wait_for(&steady, TaskRunning);
    assert_three_pods_fail_alone(&machine, &mut framework, &steady, "a hang");
}

#[test]
#[ignore = "make test-bad-pods"]
fn a_pod_that_crashed_the_kubelet_is_failed_with_the_reason_and_can_be_deleted() {
    let machine = Machine::start(Runtime::Cri);
    let plane = machine.start_control_plane();
    let kubelet = node::join(&machine, &plane, &[]);
    plane.apply(node::bound("bad", json!({"terminationGracePeriodSeconds": 1, "containers": [{}]})));
    let uid = plane.wait_for_condition("pod/bad", "Ready")["metadata"]["uid"].as_str().unwrap().to_owned();
    drop(kubelet);
    let history = json!({"times": vec![jiff::Timestamp::now(); 2], "cause": "SIGSEGV"});
    std::fs::write("/var/lib/kubelet/crashes.json", json!({"version": 1, "pods": {uid: history}}).to_string()).unwrap();

    let _kubelet = node::join(&machine, &plane, &[]);
    let status = &plane.wait_for_field("pod/bad", "/status/phase", "Failed")["status"];
    assert_eq!(
        (&status["reason"], &status["containerStatuses"][0]["ready"]),
        (&json!("KubeletCrashed"), &json!(false))
    );
    assert_eq!(machine.containers(), []);
    plane.kubectl(&["delete", "pod/bad", "--wait=false"]);
    plane.wait_until_gone("pod/bad");
}

#[test]
fn a_pod_whose_removal_crashes_fails_alone_and_does_not_stop_the_next_executor() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = start_mesos_that_crashes_at(&machine, AT_REMOVAL);
    let mut framework = Framework::new(&machine, &mesos, &[]);
    let steady = framework.launch("steady", with_volume_in_memory("exec sleep 3600"));
    framework.wait_for(&steady, TaskRunning);
    let containers = running(&machine, "steady");
    machine.step("the pod whose removal crashes the child fails alone");
    let brief = framework.launch("brief", with_volume_in_memory("true"));
    let message = framework.wait_for(&brief, TaskFailed).message;
    assert!(message.contains("crashed 3 times while it handled this pod"), "{message}");
    assert_eq!(running(&machine, "steady"), containers);
    assert!(machine.containers().iter().all(|container| container.pod == "steady"));

    machine.step("the next executor runs pods, though it cannot remove the old volume");
    // Unmounting the steady pod's volume crashes the warden, and then the next executor's child.
    supervisor(&machine).signal(Signal::SIGKILL);
    framework.wait_for(&steady, TaskFailed);
    framework.forget_executor();
    let next = framework.launch("next", json!({"restartPolicy": "Never", "containers": [{"sh": "echo ran"}]}));
    framework.wait_for(&next, TaskFinished);
    assert_eq!((framework.output(&next).as_str(), running(&machine, "steady")), ("ran\n<end>", vec![]));
}

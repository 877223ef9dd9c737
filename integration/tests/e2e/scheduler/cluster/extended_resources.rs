//! Extended resources that an operator puts in a Node's status.

use super::*;

const ALLOCATABLE: &str = "/status/allocatable/example.com~1licence";

#[test]
#[ignore = "make test-long"]
fn an_extended_resource_is_counted_across_restarts_of_the_kubelet_and_the_scheduler() {
    let machine = Machine::start(Runtime::Docker);
    let fixture = Fixture::start(&machine);
    fixture.apply_rbac();
    let (plane, on_demand) = (&fixture.plane, ["--executor-suicide-timeout=20m"]);
    let scheduler = fixture.start_scheduler(&on_demand);
    let set_capacity = |amount: Value| {
        let patch = json!({"status": {"capacity": {"example.com/licence": amount}}});
        plane.kubectl(&["patch", NODE, "--subresource=status", &format!("--patch={patch}")]);
    };
    let licensed = |name| {
        let container = json!({"resources": {"limits": {"example.com/licence": 1}}});
        pod(name, json!({"automountServiceAccountToken": false, "containers": [container]}))
    };

    machine.step("it becomes allocatable on a Node that has no kubelet yet");
    plane.wait_for_condition(NODE, "Ready");
    set_capacity(json!("1"));
    plane.wait_for_field(NODE, ALLOCATABLE, "1");
    fixture.apply(&[licensed("first")]);
    fixture.wait_until_running("first");

    machine.step("it is still used up after the restarts");
    machine.processes().into_iter().find(|it| it.has_arg("--role=child")).unwrap().signal(Signal::SIGKILL);
    scheduler.signal(Signal::SIGKILL);
    scheduler.wait();
    let _scheduler = fixture.start_scheduler(&on_demand);
    fixture.apply(&[licensed("second")]);
    let message = "0/1 nodes are available: 1 Insufficient example.com/licence. mesolet: needs 1 of example.com/licence; \
                   the most that a Node has left is 0";
    fixture.wait_until_unschedulable("second", message);

    machine.step("the new kubelet follows the capacity");
    set_capacity(json!("2"));
    fixture.wait_until_running("second");
    set_capacity(Value::Null);
    plane.wait_for_field(NODE, ALLOCATABLE, Value::Null);
    assert_eq!([states(&fixture.mesos, "first"), states(&fixture.mesos, "second")], [["TASK_RUNNING"]; 2]);
}

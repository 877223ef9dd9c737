//! A supervisor is never upgraded, so the released one must cope with a pod that crashes the new child.

use mesolet_integration::{Machine, Runtime};
use mesolet_proto::v1::TaskState::TaskRunning;
use serde_json::json;

use crate::bad_pods::crashes::{AT_START, assert_three_pods_fail_alone, start_mesos_that_crashes_at};
use crate::executor::framework::Framework;

#[test]
#[ignore = "make test-upgrade"]
fn under_the_released_supervisor_pods_that_crash_the_new_child_fail_alone() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = start_mesos_that_crashes_at(&machine, AT_START);
    let mut framework = Framework::new(&machine, &mesos, &[]);
    framework.use_program(&super::released());
    let steady = framework.launch("steady", json!({"containers": [{}]}));
    framework.wait_for(&steady, TaskRunning);
    framework.upgrade(&steady, &machine.binary());
    assert_three_pods_fail_alone(&machine, &mut framework, &steady, "SIGSYS");
}

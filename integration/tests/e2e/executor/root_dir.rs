//! The warden's cleanup of the node's root directory.

use std::path::Path;

use mesolet_integration::{Machine, Runtime, Signal};
use mesolet_proto::v1::TaskState::TaskRunning;
use serde_json::json;

use super::framework::Framework;
use super::supervisor;

#[test]
#[ignore = "make test-long"]
fn the_warden_removes_a_tree_100_000_deep() {
    let machine = Machine::start(Runtime::Cri);
    let mesos = machine.start_mesos(&[]);
    let mut framework = Framework::new(&machine, &mesos, &[]);
    framework.use_default_root();
    let main = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    let task = framework.launch("deep", json!({"volumes": [{"name": "v", "emptyDir": {}}], "containers": [main]}));
    framework.wait_for(&task, TaskRunning);
    let pods = Path::new("/var/lib/kubelet/pods");
    crate::pods::nest(&pods.join("uid-deep/volumes/kubernetes.io~empty-dir/v"), 100_000);
    supervisor(&machine).signal(Signal::SIGKILL);
    machine.assert_clean();
    assert_eq!(pods.read_dir().unwrap().count(), 0);
}

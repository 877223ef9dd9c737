//! A pod that is resized in place while it works, and what Mesos allocates to it.

use std::fs;

use mesolet_integration::*;
use serde_json::{Value, json};

use crate::mesos_settings::fixture::Fixture;

const POD: &str = "pod/busy";
/// Keeps 8 MiB in memory, and uses all the CPU time that its limit allows, for at most ten minutes.
const WORK: &str = "head -c 8388608 /dev/zero >/dev/shm/kept; exec timeout 600 sh -c 'while :; do :; done'";

/// Millicpus and MiB.
type Size = (u64, u64);

fn resources((cpu, memory): Size) -> Value {
    let amounts = json!({"cpu": format!("{cpu}m"), "memory": format!("{memory}Mi")});
    json!({"requests": amounts, "limits": amounts})
}

impl Fixture<'_> {
    fn resize(&self, size: Size) {
        let patch = json!({"spec": {"containers": [{"name": "main", "resources": resources(size)}]}});
        self.plane.kubectl(&["patch", POD, "--subresource=resize", &format!("--patch={patch}")]);
    }

    /// What the pod's own task and its extra tasks hold, by the master.
    fn allocation(&self) -> Size {
        let is_its = |task: &Value| task["name"] == "busy.default" || task["name"] == "mesolet-extra";
        let is_live = |task: &Value| task["state"] == "TASK_STAGING" || task["state"] == "TASK_RUNNING";
        let live = self.mesos.tasks().into_iter().filter(|task| is_its(task) && is_live(task));
        let held = Vec::from_iter(live.flat_map(|task| task["resources"].as_array().unwrap().clone()));
        let sum = |name: &str| {
            held.iter().filter(|it| it["name"] == name).map(|it| it["scalar"]["value"].as_f64().unwrap()).sum::<f64>()
        };
        ((sum("cpus") * 1000.0).round() as u64, sum("mem").round() as u64)
    }

    /// The limits in the container's cgroup, as the container reads them.
    fn limits(&self, container: &Container) -> Size {
        let read = |files: [&str; 2]| {
            let read = |file| fs::read_to_string(format!("/proc/{}/root/sys/fs/cgroup/{file}", container.pid)).ok();
            files.into_iter().find_map(read).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap()
        };
        (read(["cpu.max", "cpu/cpu.cfs_quota_us"]) / 100, read(["memory.max", "memory/memory.limit_in_bytes"]) >> 20)
    }

    /// Waits for the pod to have this size, and Mesos that allocation. The limits never exceed the allocation meanwhile.
    #[track_caller]
    fn wait_for_size(&self, container: &Container, size: Size, allocation: Size) {
        wait_for(&format!("the size {size:?}, in {allocation:?} of Mesos"), || {
            let (before, held, after) = (self.limits(container), self.allocation(), self.limits(container));
            assert!(before != after || (held.0 >= after.0 && held.1 >= after.1), "{after:?} in {held:?}");
            let status = self.plane.get(POD)["status"].take();
            let is_shown = status["containerStatuses"][0]["resources"] == resources(size);
            let is_done = is_shown && !status["conditions"].to_string().contains("PodResize");
            if is_done && (after, held) == (size, allocation) {
                Ok(())
            } else {
                Err(format!("{after:?} in {held:?}: {status}"))
            }
        });
    }

    /// Returns the condition's message.
    #[track_caller]
    fn wait_for_reason(&self, reason: &str) -> String {
        wait_for(&format!("the resize to be {reason}"), || {
            let conditions = self.plane.get(POD)["status"]["conditions"].take();
            let found = conditions.as_array().unwrap().iter().find(|it| it["reason"] == reason);
            found.map(|it| it["message"].as_str().unwrap().to_owned()).ok_or(conditions.to_string())
        })
    }

    fn kill_child(&self) {
        let child = self.machine.processes().into_iter().find(|it| it.has_arg("--role=child")).unwrap();
        child.signal(Signal::SIGKILL);
    }
}

fn a_busy_pod_grows_and_shrinks_through_crashes(runtime: Runtime) {
    let machine = Machine::start(runtime);
    let fixture = Fixture::start(&machine, &[], &[]);
    let scheduler = fixture.start_scheduler(&[]);
    fixture.create_pod("busy", json!({"containers": [{"sh": WORK, "resources": resources((100, 32))}]}));
    let container = fixture.wait_until_running("busy");

    machine.step("it grows and shrinks, and Mesos follows down to the size of its own task");
    for (size, allocation) in
        [((300, 96), (300, 96)), ((400, 64), (400, 64)), ((50, 48), (100, 48)), ((200, 32), (200, 32))]
    {
        fixture.resize(size);
        fixture.wait_for_size(&container, size, allocation);
    }

    machine.step("a memory limit below the usage kills nothing");
    fixture.resize((200, 7));
    assert!(fixture.wait_for_reason("Error").contains("below current usage"));
    fixture.resize((200, 32));
    fixture.wait_for_size(&container, (200, 32), (200, 32));

    machine.step("more than the agent has is infeasible");
    fixture.resize((200, 8000));
    assert!(fixture.wait_for_reason("Infeasible").starts_with("Node didn't have enough capacity: memory"));

    machine.step("growth is deferred while there is no scheduler, through a crash of the child");
    drop(scheduler);
    fixture.resize((250, 128));
    assert!(fixture.wait_for_reason("Deferred").starts_with("Waiting for an offer"));
    fixture.kill_child();
    fixture.resize((250, 160));
    wait_for("the new child to answer", || fixture.wait_for_reason("Deferred").contains(&(160 << 20).to_string()));
    assert_eq!((fixture.limits(&container), fixture.allocation()), ((200, 32), (200, 32)));
    let scheduler = fixture.start_scheduler(&[]);
    fixture.wait_for_size(&container, (250, 160), (250, 160));

    machine.step("growth is deferred while another pod's task holds the memory");
    let large = json!({"requests": {"memory": "3500Mi"}});
    fixture.create_pod("large", json!({"containers": [{"resources": large}]}));
    fixture.wait_until_running("large");
    fixture.resize((250, 1000));
    assert!(fixture.wait_for_reason("Deferred").starts_with("Node didn't have enough resource: memory"));
    fixture.plane.kubectl(&["delete", "pod", "large", "--wait=false"]);
    fixture.wait_for_size(&container, (250, 1000), (250, 1000));

    machine.step("extra tasks outlive the scheduler, the child and the agent");
    drop(scheduler);
    fixture.kill_child();
    let _scheduler = fixture.start_scheduler(&[]);
    fixture.resize((150, 64));
    fixture.wait_for_size(&container, (150, 64), (150, 64));
    fixture.mesos.kill_agent();
    fixture.mesos.start_agent();
    fixture.resize((300, 64));
    fixture.wait_for_size(&container, (300, 64), (300, 64));

    machine.step("it was never restarted, and its tasks end with it");
    assert_eq!(machine.wait_for_container("busy", "main"), container);
    assert_eq!(fixture.plane.get(POD)["status"]["containerStatuses"][0]["restartCount"], 0);
    fixture.plane.kubectl(&["delete", POD]);
    wait_for("its tasks to end", || fixture.allocation() == (0, 0));
}

#[test]
fn cri() {
    a_busy_pod_grows_and_shrinks_through_crashes(Runtime::Cri);
}

#[test]
#[ignore = "make test-long"]
fn docker() {
    a_busy_pod_grows_and_shrinks_through_crashes(Runtime::Docker);
}

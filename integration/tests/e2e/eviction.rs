//! Eviction, and the refusal of pods under node pressure. Shortages come from thresholds and small file systems.

use std::fs;
use std::path::Path;

use mesolet_integration::{Kubelet, Machine, Runtime, on_both_runtimes, wait_for};
use serde_json::{Value, json};

on_both_runtimes!(
    disk_pressure_evicts_the_heaviest_user,
    a_pod_over_its_own_disk_limit_is_evicted,
    under_pid_pressure_only_a_critical_pod_runs,
);

/// A pod that runs `script` with the volume `v` at `/v`, and then keeps running.
fn writer(script: &str, empty_dir: Value) -> Value {
    let main = json!({"sh": format!("{script}; exec sleep 3600"), "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    json!({"containers": [main], "volumes": [{"name": "v", "emptyDir": empty_dir}]})
}

#[track_caller]
fn eviction_message(kubelet: &Kubelet, name: &str) -> String {
    let pod = kubelet.wait_for_status(name, "/phase", "Failed");
    assert_eq!(pod["status"]["reason"], "Evicted", "{pod}");
    pod["status"]["message"].as_str().unwrap().to_owned()
}

fn disk_pressure_evicts_the_heaviest_user(machine: &Machine) {
    fs::create_dir("/var/lib/kubelet").unwrap();
    let small = ["-t", "tmpfs", "-o", "size=32m,nr_inodes=1000", "tmpfs", "/var/lib/kubelet"];
    machine.output(machine.command("mount").args(small)).success();
    let flags = |transition| {
        let hard = "--eviction-hard=nodefs.available<50%,nodefs.inodesFree<50%";
        [hard, "--housekeeping-interval=100ms", "--eviction-pressure-transition-period", transition]
    };
    let kubelet = machine.start_kubelet(&flags("0s"));
    kubelet.add("light", writer("head -c 1000000 /dev/zero >/v/f", json!({})));
    let light = machine.wait_for_container("light-node1", "main");
    machine.step("the pod that uses up the inodes is evicted, and the next pod runs");
    kubelet.add("many", writer("cd /v; touch $(seq 600)", json!({})));
    assert!(eviction_message(&kubelet, "many").starts_with("The node was low on resource: inodes. "));
    kubelet.remove("many");
    kubelet.add("after", json!({"containers": [{}]}));
    kubelet.wait_for_status("after", "/phase", "Running");

    machine.step("the pod that uses up the space is evicted");
    drop(kubelet);
    let kubelet = machine.start_kubelet(&flags("1h"));
    kubelet.add("heavy", writer("head -c 20000000 /dev/zero >/v/f", json!({})));
    let message = eviction_message(&kubelet, "heavy");
    assert!(
        message.starts_with("The node was low on resource: ephemeral-storage. Threshold quantity: 16Mi"),
        "{message}"
    );
    machine.check("pods are refused during the transition period", || {
        kubelet.add("late", json!({"containers": [{}]}));
        assert!(eviction_message(&kubelet, "late").contains("The node had condition: [DiskPressure]."));
    });
    machine.check("the light user keeps running", || {
        assert_eq!(machine.wait_for_container("light-node1", "main").id, light.id);
    });
}

fn a_pod_over_its_own_disk_limit_is_evicted(machine: &Machine) {
    let kubelet = machine.start_kubelet(&["--volume-stats-agg-period=200ms", "--sync-frequency=200ms"]);
    let limited = |script| {
        let mut spec = writer(script, json!({}));
        spec["containers"][0]["resources"] = json!({"limits": {"ephemeral-storage": "2Mi"}});
        spec
    };
    kubelet.add("within", limited("head -c 500000 /dev/zero >/v/f"));
    let within = machine.wait_for_container("within-node1", "main");
    kubelet.add("volume", writer("head -c 3000000 /dev/zero >/v/f", json!({"sizeLimit": "1Mi"})));
    kubelet.add("layer", limited("head -c 3000000 /dev/zero >/tmp/f"));
    kubelet.add("log", limited("head -c 3000000 /dev/zero"));

    machine.check("an emptyDir over its size limit evicts its pod", || {
        assert_eq!(eviction_message(&kubelet, "volume"), "Usage of EmptyDir volume \"v\" exceeds the limit \"1Mi\". ");
    });
    machine.check("the writable layer and the log count towards the limit", || {
        for name in ["layer", "log"] {
            let message = "Pod ephemeral local storage usage exceeds the total limit of containers 2Mi. ";
            assert_eq!(eviction_message(&kubelet, name), message);
        }
    });
    machine.check("an evicted pod loses its containers, and keeps its status", || {
        wait_for("the evicted pods' containers to go", || {
            let left: Vec<_> = machine.containers().into_iter().filter(|container| !container.sandbox).collect();
            if left == [within.clone()] { Ok(()) } else { Err(left) }
        });
        assert!(eviction_message(&kubelet, "layer").contains("exceeds"), "its status outlasts its containers");
    });
}

fn under_pid_pressure_only_a_critical_pod_runs(machine: &Machine) {
    let kubelet = machine.start_kubelet(&[]);
    let handles_term = "trap 'printf asked >/dev/termination-log; exit 0' TERM; touch /tmp/ready; sleep 3600 & wait";
    kubelet.add("before", json!({"containers": [{"sh": handles_term}], "terminationGracePeriodSeconds": 600}));
    let before = machine.wait_for_container("before-node1", "main");
    wait_for("its trap", || Path::new(&format!("/proc/{}/root/tmp/ready", before.pid)).exists());
    drop(kubelet);

    let kubelet = machine.start_kubelet(&[
        "--eviction-soft=pid.available<1G",
        "--eviction-soft-grace-period=pid.available=500ms",
        "--eviction-max-pod-grace-period=60",
        "--housekeeping-interval=100ms",
    ]);
    kubelet.add("critical", json!({"containers": [{}], "priorityClassName": "system-node-critical"}));
    kubelet.add("late", json!({"containers": [{"resources": {"requests": {"cpu": "10m"}}}]}));
    machine.check("a new pod is refused", || {
        assert!(eviction_message(&kubelet, "late").contains("The node had condition: [PIDPressure]."));
    });
    machine.check("a running pod is evicted gracefully", || {
        assert!(eviction_message(&kubelet, "before").starts_with("The node was low on resource: pids. "));
        kubelet.wait_for_status("before", "/containerStatuses/0/state/terminated/message", "asked");
    });
    machine.check("a critical pod runs", || {
        kubelet.wait_for_status("critical", "/phase", "Running");
    });
}

#[test]
fn the_default_thresholds_refuse_pods_on_a_nearly_full_disk() {
    let machine = Machine::start(Runtime::Docker);
    fs::create_dir("/var/lib/kubelet").unwrap();
    machine
        .output(machine.command("mount").args(["-t", "tmpfs", "-o", "size=10m", "tmpfs", "/var/lib/kubelet"]))
        .success();
    fs::write("/var/lib/kubelet/ballast", vec![0; 9_600_000]).unwrap();
    let kubelet = machine.start_kubelet(&[]);
    kubelet.add("refused", json!({"containers": [{}]}));
    assert!(eviction_message(&kubelet, "refused").contains("[DiskPressure]"));
    kubelet.process().wait_for_stderr("--eviction-hard");
}

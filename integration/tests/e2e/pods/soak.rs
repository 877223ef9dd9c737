//! `make soak`: pods come and go by the hundred, and the kubelet and the machine end as they began.

use std::fs;
use std::time::Instant;

use mesolet_integration::{Kubelet, Machine, Runtime, pod, wait_for};
use serde_json::json;

const ROUNDS: usize = 10;
/// By the end of these, the allocator's arenas and the list of recent events are full.
const WARM_ROUNDS: usize = 4;
/// Two KiB for each pod of the later rounds, which is less than one copy of its spec.
const SLACK_KIB: usize = 1200;

#[test]
#[ignore = "make soak"]
fn docker() {
    soak(&Machine::start(Runtime::Docker));
}

#[test]
#[ignore = "make soak"]
fn cri() {
    soak(&Machine::start(Runtime::Cri));
}

fn soak(machine: &Machine) {
    let pods = std::env::var("MESOLET_SOAK_PODS").map_or(100, |count| count.parse().unwrap());
    let kubelet = machine.start_kubelet(&[]);
    start_and_remove(&kubelet, "first", 1);
    // `mesolet-starter` stays for a second after its last start.
    let tree = wait_for("only cgroups to be left", || {
        let left = machine.leaks();
        if left.iter().all(|line| line.starts_with("cgroup ")) { Ok(left) } else { Err(left) }
    });
    let idle_descriptors = descriptors(&kubelet);

    let mut memory = Vec::new();
    for round in 1..=ROUNDS {
        let began = Instant::now();
        start_and_remove(&kubelet, &format!("round{round}"), pods);
        wait_for("only the empty tree to be left", || {
            let mut left = machine.leaks();
            left.retain(|line| !tree.contains(line));
            if left.is_empty() { Ok(()) } else { Err(left) }
        });
        for folder in ["/var/lib/kubelet/pods", "/var/log/pods", "/var/log/containers"] {
            assert_eq!(fs::read_dir(folder).unwrap().count(), 0, "{folder}");
        }
        memory.push(anonymous_kib(&kubelet));
        println!(
            "{:?} round {round}: {:.0?}, {} descriptors, {} KiB",
            machine.runtime(),
            began.elapsed(),
            descriptors(&kubelet).len(),
            memory[round - 1]
        );
    }
    wait_for(&format!("no more descriptors than {idle_descriptors:?}"), || {
        let open = descriptors(&kubelet);
        if open.len() <= idle_descriptors.len() { Ok(()) } else { Err(open) }
    });
    // Compare the late minimum: a leak raises that too, while peaks come from the allocator.
    let (warm, last) = (memory[..WARM_ROUNDS].iter().max().unwrap(), memory[ROUNDS - 3..].iter().min().unwrap());
    assert!(*last <= warm + SLACK_KIB, "KiB after each round: {memory:?}");
}

/// Each pod has a sandbox, a probed server, a tmpfs and a sub-path, and a name that no earlier one had.
fn start_and_remove(kubelet: &Kubelet, prefix: &str, count: usize) {
    let spec = json!({
        "volumes": [{"name": "memory", "emptyDir": {"medium": "Memory"}}],
        "containers": [{
            "sh": "echo up; exec httpd -f -p 80",
            "volumeMounts": [{"name": "memory", "mountPath": "/part", "subPath": "part"}],
            "readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 2},
        }],
    });
    let names: Vec<_> = (0..count).map(|index| format!("{prefix}-{index}")).collect();
    let pods: Vec<_> = names.iter().map(|name| pod(name, spec.clone())).collect();
    let list = |items| json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();

    kubelet.write("soak", &list(pods));
    count_down(kubelet, "ready", |pods| {
        count - pods.iter().filter(|pod| pod["status"]["containerStatuses"][0]["ready"] == true).count()
    });
    kubelet.write("soak", &list(Vec::new()));
    count_down(kubelet, "gone", <[_]>::len);
}

/// Waits until no pod remains. The timeout starts again whenever the count falls.
fn count_down(kubelet: &Kubelet, state: &str, remaining: impl Fn(&[serde_json::Value]) -> usize) {
    let mut left = usize::MAX;
    while left > 0 {
        left = wait_for(&format!("one more of {left} pods to be {state}"), || {
            // A hundred statuses take long to write, so asking often would starve the kubelet.
            std::thread::sleep(std::time::Duration::from_millis(500));
            Some(remaining(&kubelet.pods())).filter(|now| *now < left)
        });
    }
}

fn descriptors(kubelet: &Kubelet) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{}/fd", kubelet.process().pid())).unwrap();
    entries.flatten().filter_map(|entry| Some(fs::read_link(entry.path()).ok()?.display().to_string())).collect()
}

fn anonymous_kib(kubelet: &Kubelet) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", kubelet.process().pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

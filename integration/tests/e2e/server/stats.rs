//! Usage statistics, metrics and the profile.

use mesolet_integration::{ControlPlane, Machine, http, wait_for};
use serde_json::json;

use super::add;
use super::client::Client;

const MIB: f64 = (1 << 20) as f64;

/// The value of the one sample whose line has all of `parts`, the first at its start.
#[track_caller]
pub(super) fn sample(page: &str, parts: &[&str]) -> f64 {
    let mut lines =
        page.lines().filter(|line| line.starts_with(parts[0]) && parts.iter().all(|part| line.contains(part)));
    let (Some(line), None) = (lines.next(), lines.next()) else { panic!("not exactly one {parts:?} in\n{page}") };
    line.split(' ').nth(1).unwrap().parse().unwrap()
}

pub(super) fn check(machine: &Machine, plane: &ControlPlane, admin: &Client) {
    // `dd` keeps its buffer for as long as no one reads the pipe.
    let script = "head -c 1048576 /dev/zero >/v/f; echo busy; dd if=/dev/zero bs=20M count=1 | { head -c1 >/tmp/full; while :; do :; done; }";
    let main = json!({
        "sh": script,
        "resources": {"limits": {"cpu": "100m", "memory": "64Mi"}},
        "readinessProbe": {"exec": {"command": ["test", "-s", "/tmp/full"]}, "periodSeconds": 1, "timeoutSeconds": 30},
        "volumeMounts": [{"name": "v", "mountPath": "/v"}],
    });
    add(plane, "busy", json!({"containers": [main], "volumes": [{"name": "v", "emptyDir": {}}]}));
    plane.wait_for_condition("pod/busy", "Ready");
    let (own, in_memory) = (["container=\"main\"", "pod=\"busy\""], 20.0 * MIB..40.0 * MIB);
    let of_busy = |page: &str, name: &str| sample(page, &[name, own[0], own[1]]);

    machine.check("/stats/summary has the pod's real usage", || {
        let pod = wait_for("the pod to use about its limit of CPU", || {
            let summary = admin.json("/stats/summary");
            assert_eq!(summary["node"]["nodeName"], "node1");
            assert!(summary["node"]["fs"]["capacityBytes"].as_u64() > Some(0), "{summary}");
            let pod =
                summary["pods"].as_array().unwrap().iter().find(|pod| pod["podRef"]["name"] == "busy").unwrap().clone();
            let cores = pod["containers"][0]["cpu"]["usageNanoCores"].as_f64().unwrap() / 1e9;
            if (0.02..0.2).contains(&cores) { Ok(pod) } else { Err(cores) }
        });
        let memory = &pod["containers"][0]["memory"];
        let [used, left] = ["workingSetBytes", "availableBytes"].map(|field| memory[field].as_f64().unwrap());
        assert!(in_memory.contains(&used) && used + left == 64.0 * MIB, "{memory}");
        assert_eq!(
            (&pod["volume"][0]["usedBytes"], &pod["network"]["name"]),
            (&json!(1 << 20), &json!("eth0")),
            "{pod}"
        );
        assert!(pod["containers"][0]["logs"]["usedBytes"].as_u64() > Some(30), "{pod}");
    });

    machine.check("/metrics/resource has the usage of containers, pods and the node", || {
        let resource = admin.text("/metrics/resource");
        assert!(in_memory.contains(&of_busy(&resource, "container_memory_working_set_bytes{")));
        let [container, whole, node] = [
            of_busy(&resource, "container_cpu_usage_seconds_total{"),
            sample(&resource, &["pod_cpu_usage_seconds_total{", own[1]]),
            sample(&resource, &["node_cpu_usage_seconds_total "]),
        ];
        assert!(0.0 < container && container <= whole && whole < node, "{resource}");
        let mut usage = resource
            .lines()
            .filter(|line| !line.starts_with('#') && (line.contains("_usage_") || line.contains("_bytes")));
        assert!(usage.all(|line| line.split(' ').count() == 3), "a sample has no time");
    });

    machine.check("cAdvisor's metrics are served, and their open port is on loopback only", || {
        let on_loopback = http::get("127.0.0.1:4194", "/metrics").unwrap().text();
        for page in [admin.text("/metrics/cadvisor"), on_loopback] {
            assert_eq!(of_busy(&page, "container_spec_cpu_quota{"), 10_000.0);
            assert!(of_busy(&page, "container_cpu_cfs_throttled_periods_total{") > 0.0);
            assert!(in_memory.contains(&of_busy(&page, "container_memory_rss{")));
            assert!(of_busy(&page, "container_processes{") >= 3.0);
            let is_traffic = |line: &&str| line.starts_with("container_network_transmit_bytes_total{");
            let traffic = Vec::from_iter(page.lines().filter(is_traffic).filter(|line| line.contains(own[1])));
            assert!(
                matches!(traffic[..], [line] if line.contains("eth0") && !line.contains("image=\"\"")),
                "{traffic:?}"
            );
        }
        assert!(http::get("10.200.0.1:4194", "/metrics").is_err(), "the open port is on loopback only");
    });

    machine.check("/metrics counts containers and pod starts", || {
        let page = admin.text("/metrics");
        assert_eq!(sample(&page, &["kubelet_running_containers{", "\"running\""]), 2.0);
        let failed = sample(&page, &["kubelet_started_containers_errors_total{", "ErrImageNeverPull"]);
        assert_eq!(sample(&page, &["kubelet_started_containers_total{"]) - failed, 4.0);
        assert_eq!(sample(&page, &["kubelet_pod_start_duration_seconds_count"]), 3.0);
        assert_eq!(sample(&page, &["volume_manager_total_volumes{", "empty-dir", "actual"]), 2.0);
        assert!(sample(&page, &["kubelet_runtime_operations_total{", "\"start_container\""]) >= 4.0);
        assert!(sample(&page, &["rest_client_requests_total{", "\"200\"", "PATCH"]) >= 3.0);
        assert!(sample(&page, &["process_resident_memory_bytes"]) > MIB);
    });
    machine.check("/metrics/probes counts probes", || {
        wait_for("a probe to be counted", || {
            admin.text("/metrics/probes").contains("probe_type=\"Readiness\",result=\"successful\"}")
        });
    });

    machine.check("a CPU profile is served", || {
        let (status, profile) = admin.send("GET", "/debug/pprof/profile?seconds=1");
        assert!(status == 200 && profile.windows(11).any(|text| text == b"nanoseconds"), "{status}");
    });
}

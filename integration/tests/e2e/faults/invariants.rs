//! The invariants, checked against the kernel, the runtimes, Mesos and the API server, but never against mesolet
//! itself.

use std::collections::BTreeSet;
use std::{fs, io};

use mesolet_integration::wait_for;
use serde_json::Value;

use super::testbed::{AGENTS, Testbed};
use super::workload;

/// Waits until the cluster is stable and violates no invariant, and returns its pods.
#[track_caller]
pub(super) fn wait_until_stable(testbed: &Testbed) -> Vec<Value> {
    let pods = wait_for("the invariants", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        match transient_violations(testbed) {
            Ok((pods, violations)) if violations.is_empty() => Ok(pods),
            Ok((_, violations)) => Err(violations),
            Err(error) => Err(vec![error.to_string()]),
        }
    });
    assert_eq!(permanent_violations(testbed), [""; 0]);
    pods
}

/// Violations that, once they have happened, can never be repaired.
pub(super) fn permanent_violations(testbed: &Testbed) -> Vec<String> {
    let again = workload::starts(testbed).into_iter().filter(|(_, agents)| agents.len() > 1);
    let again = again.map(|((name, _), agents)| format!("started again: {name}, on {agents:?}"));
    again.chain(testbed.monitor.duplicates().iter().map(|name| format!("ran twice at once: {name}"))).collect()
}

/// The pods, and the violations that may still resolve themselves.
pub(super) fn transient_violations(testbed: &Testbed) -> io::Result<(Vec<Value>, Vec<String>)> {
    let pods = testbed.api.list("pods")?;
    let mut violations = Vec::from_iter(pods.iter().filter_map(stuck));
    violations.extend(unmatched_tasks(testbed, &pods)?);
    for (index, agent) in AGENTS.into_iter().enumerate() {
        let node = testbed.api.get(&format!("/api/v1/nodes/{agent}"))?;
        let taints = node["spec"]["taints"].as_array().into_iter().flatten();
        if !has_condition(&node, "Ready")
            || taints.into_iter().any(|it| it["key"] != "node.kubernetes.io/unschedulable")
        {
            violations.push(format!("unhealthy Node: {agent}: {} {}", node["spec"], node["status"]["conditions"]));
        }
        let here = Vec::from_iter(pods.iter().filter(|pod| pod["spec"]["nodeName"] == agent));
        violations
            .extend(on_agent(testbed, index, &here).into_iter().map(|violation| format!("{violation}, on {agent}")));
    }
    Ok((pods, violations))
}

pub(super) fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap_or_default()
}

pub(super) fn uid(pod: &Value) -> &str {
    pod["metadata"]["uid"].as_str().unwrap_or_default()
}

pub(super) fn has_ended(pod: &Value) -> bool {
    pod["status"]["phase"] == "Succeeded" || pod["status"]["phase"] == "Failed"
}

pub(super) fn has_condition(object: &Value, condition: &str) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| it["type"] == condition && it["status"] == "True")
}

fn stuck(pod: &Value) -> Option<String> {
    let state = match pod["status"]["phase"].as_str()? {
        _ if !pod["metadata"]["deletionTimestamp"].is_null() => "Terminating",
        "Running" if !has_condition(pod, "Ready") => "unready",
        "Running" | "Succeeded" | "Failed" => return None,
        other => other,
    };
    Some(format!("stuck {state}: {} {}", name(pod), pod["status"]))
}

/// The master lists a task until its terminal status is acknowledged. Each that it lists runs one live pod.
fn unmatched_tasks(testbed: &Testbed, pods: &[Value]) -> io::Result<Vec<String>> {
    let live = pods.iter().filter(|pod| !has_ended(pod) && pod["spec"]["nodeName"].is_string());
    let task_of = |pod: &Value| pod["metadata"]["annotations"]["k8s.mesosphere.io/task-id"].to_string();
    let mut named = BTreeSet::from_iter(live.map(task_of));
    let (listed, mut violations) = (testbed.query("GET_TASKS")?, Vec::new());
    for task in ["tasks", "unreachable_tasks"].iter().flat_map(|list| listed[list].as_array().into_iter().flatten()) {
        let id = task["task_id"]["value"].to_string();
        if !named.remove(&id) {
            violations.push(format!("task with no pod: {id} is {}", task["state"]));
        } else if task["state"] != "TASK_RUNNING" {
            violations.push(format!("task not running: {id} is {}", task["state"]));
        }
    }
    violations.extend(named.iter().map(|id| format!("pod with no task: {id}")));
    Ok(violations)
}

/// A pod that has ended keeps its dead containers and its directory, for their logs.
fn on_agent(testbed: &Testbed, index: usize, pods: &[&Value]) -> Vec<String> {
    let (host, mut violations) = (testbed.host(AGENTS[index]), Vec::new());
    let known = Vec::from_iter(pods.iter().map(|pod| uid(pod)));
    let live = BTreeSet::from_iter(pods.iter().filter(|pod| !has_ended(pod)).map(|pod| uid(pod)));

    let pod_cgroups = testbed.monitor.pod_cgroups(index);
    for pod in pod_cgroups.iter().filter(|pod| !live.contains(pod.uid.as_str()) && !pod.pids.is_empty()) {
        violations.push(format!("orphan processes: {:?} of pod {}", pod.pids, pod.uid));
    }
    for uid in live.iter().filter(|uid| !pod_cgroups.iter().any(|pod| pod.uid == **uid && pod.pids.len() == 2)) {
        violations.push(format!("not one sandbox and one container: pod {uid}"));
    }
    match host.containers_of_other_pods(testbed.runtime, &known) {
        Ok(others) => violations.extend(others.iter().map(|id| format!("orphan container: {id}"))),
        Err(error) => violations.push(format!("no answer from the runtime: {error}")),
    }

    let names = |folder: &str| {
        let entries = fs::read_dir(host.path(folder)).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
    };
    let directories = names("/var/lib/kubelet/pods").filter(|uid| !known.contains(&uid.as_str()));
    violations.extend(directories.map(|uid| format!("orphan directory: pod {uid}")));
    let addresses = names("/run/cni/networks").flat_map(|it| names(&format!("/run/cni/networks/{it}")));
    let in_use = |ip: &String| pods.iter().any(|pod| !has_ended(pod) && pod["status"]["podIP"] == *ip);
    let addresses = addresses.filter(|name| name.starts_with("10.") && !in_use(name));
    violations.extend(addresses.map(|ip| format!("orphan address: {ip}")));

    violations.extend(host.processes().iter().filter(|it| it.args.is_empty()).map(|it| format!("zombie: {it:?}")));
    for role in ["supervisor", "child", "warden", "kube-proxy"] {
        let count = testbed.processes(AGENTS[index], role).len();
        violations.extend((count != 1).then(|| format!("not one {role} but {count}")));
    }
    violations
}

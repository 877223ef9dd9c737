//! What must hold, by the word of the kernel, the runtimes, Mesos and the API server. mesolet is asked nothing.

use std::collections::BTreeSet;
use std::{fs, io};

use mesolet_integration::wait_for;
use serde_json::Value;

use super::rig::{AGENTS, Rig};
use super::workload;

/// Waits until the cluster is at rest with nothing amiss, and returns its pods.
#[track_caller]
pub(super) fn settle(rig: &Rig) -> Vec<Value> {
    let pods = wait_for("the invariants", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        match unrest(rig) {
            Ok((pods, breaches)) if breaches.is_empty() => Ok(pods),
            Ok((_, breaches)) => Err(breaches),
            Err(error) => Err(vec![error.to_string()]),
        }
    });
    assert_eq!(history(rig), [""; 0]);
    pods
}

/// Breaches that nothing can mend.
pub(super) fn history(rig: &Rig) -> Vec<String> {
    let again = workload::starts(rig).into_iter().filter(|(_, agents)| agents.len() > 1);
    let again = again.map(|((name, _), agents)| format!("started again: {name}, on {agents:?}"));
    again.chain(rig.witness.doubles().iter().map(|name| format!("ran twice at once: {name}"))).collect()
}

/// The pods, and the breaches that may be passing.
pub(super) fn unrest(rig: &Rig) -> io::Result<(Vec<Value>, Vec<String>)> {
    let pods = rig.api.list("pods")?;
    let mut breaches = Vec::from_iter(pods.iter().filter_map(stuck));
    breaches.extend(unmatched_tasks(rig, &pods)?);
    for (index, agent) in AGENTS.into_iter().enumerate() {
        let node = rig.api.get(&format!("/api/v1/nodes/{agent}"))?;
        let taints = node["spec"]["taints"].as_array().into_iter().flatten();
        if !holds(&node, "Ready") || taints.into_iter().any(|it| it["key"] != "node.kubernetes.io/unschedulable") {
            breaches.push(format!("unfit Node: {agent}: {} {}", node["spec"], node["status"]["conditions"]));
        }
        let here = Vec::from_iter(pods.iter().filter(|pod| pod["spec"]["nodeName"] == agent));
        breaches.extend(on_agent(rig, index, &here).into_iter().map(|breach| format!("{breach}, on {agent}")));
    }
    Ok((pods, breaches))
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

pub(super) fn holds(object: &Value, condition: &str) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| it["type"] == condition && it["status"] == "True")
}

fn stuck(pod: &Value) -> Option<String> {
    let state = match pod["status"]["phase"].as_str()? {
        _ if !pod["metadata"]["deletionTimestamp"].is_null() => "Terminating",
        "Running" if !holds(pod, "Ready") => "unready",
        "Running" | "Succeeded" | "Failed" => return None,
        other => other,
    };
    Some(format!("stuck {state}: {} {}", name(pod), pod["status"]))
}

/// The master lists a task until its terminal status is acknowledged. Each that it lists runs one live pod.
fn unmatched_tasks(rig: &Rig, pods: &[Value]) -> io::Result<Vec<String>> {
    let live = pods.iter().filter(|pod| !has_ended(pod) && pod["spec"]["nodeName"].is_string());
    let task_of = |pod: &Value| pod["metadata"]["annotations"]["k8s.mesosphere.io/task-id"].to_string();
    let mut named = BTreeSet::from_iter(live.map(task_of));
    let (listed, mut breaches) = (rig.ask("GET_TASKS")?, Vec::new());
    for task in ["tasks", "unreachable_tasks"].iter().flat_map(|list| listed[list].as_array().into_iter().flatten()) {
        let id = task["task_id"]["value"].to_string();
        if !named.remove(&id) {
            breaches.push(format!("task with no pod: {id} is {}", task["state"]));
        } else if task["state"] != "TASK_RUNNING" {
            breaches.push(format!("task not running: {id} is {}", task["state"]));
        }
    }
    breaches.extend(named.iter().map(|id| format!("pod with no task: {id}")));
    Ok(breaches)
}

/// A pod that has ended keeps its dead containers and its directory, for their logs.
fn on_agent(rig: &Rig, index: usize, pods: &[&Value]) -> Vec<String> {
    let (host, mut breaches) = (rig.host(AGENTS[index]), Vec::new());
    let known = Vec::from_iter(pods.iter().map(|pod| uid(pod)));
    let live = BTreeSet::from_iter(pods.iter().filter(|pod| !has_ended(pod)).map(|pod| uid(pod)));

    let occupants = rig.witness.occupants(index);
    for pod in occupants.iter().filter(|pod| !live.contains(pod.uid.as_str()) && !pod.pids.is_empty()) {
        breaches.push(format!("orphan processes: {:?} of pod {}", pod.pids, pod.uid));
    }
    for uid in live.iter().filter(|uid| !occupants.iter().any(|pod| pod.uid == **uid && pod.pids.len() == 2)) {
        breaches.push(format!("not one sandbox and one container: pod {uid}"));
    }
    match host.containers_not_of(rig.runtime, &known) {
        Ok(others) => breaches.extend(others.iter().map(|id| format!("orphan container: {id}"))),
        Err(error) => breaches.push(format!("no answer from the runtime: {error}")),
    }

    let names = |folder: &str| {
        let entries = fs::read_dir(host.path(folder)).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
    };
    let directories = names("/var/lib/kubelet/pods").filter(|uid| !known.contains(&uid.as_str()));
    breaches.extend(directories.map(|uid| format!("orphan directory: pod {uid}")));
    let addresses = names("/run/cni/networks").flat_map(|it| names(&format!("/run/cni/networks/{it}")));
    let in_use = |ip: &String| pods.iter().any(|pod| !has_ended(pod) && pod["status"]["podIP"] == *ip);
    let addresses = addresses.filter(|name| name.starts_with("10.") && !in_use(name));
    breaches.extend(addresses.map(|ip| format!("orphan address: {ip}")));

    breaches.extend(host.processes().iter().filter(|it| it.args.is_empty()).map(|it| format!("zombie: {it:?}")));
    for role in ["supervisor", "child", "warden", "kube-proxy"].into_iter().filter(|_| !live.is_empty()) {
        let count = rig.processes(AGENTS[index], role).len();
        breaches.extend((count != 1).then(|| format!("not one {role} but {count}")));
    }
    breaches
}

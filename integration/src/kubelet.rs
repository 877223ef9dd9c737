//! `mesolet kubelet` on a directory of manifests, seen through its loopback port.

use std::process::Command;

use serde_json::{Value, json};

use crate::http;
use crate::image::IMAGE;
use crate::machine::Machine;
use crate::namespaces::NODE_NAME;
use crate::process::Process;
use crate::wait::wait_for;

const ADDRESS: &str = "127.0.0.1:10248";
const FOLDER: &str = "static-pods";

/// A standalone kubelet. Its methods take a pod's name as the manifest has it; the runtime shows it with `-node1`
/// added.
pub struct Kubelet<'m> {
    machine: &'m Machine,
    process: Process,
}

impl Machine {
    /// Returns when the kubelet answers. Dropping it kills it, and the next kubelet finds the same manifests.
    pub fn start_kubelet(&self, flags: &[&str]) -> Kubelet<'_> {
        self.start_kubelet_with(|command| _ = command.args(flags))
    }

    pub fn start_kubelet_with(&self, adjust: impl FnOnce(&mut Command)) -> Kubelet<'_> {
        std::fs::create_dir_all(self.dir().join(FOLDER)).unwrap();
        let mut command = self.mesolet(&["kubelet", "--config", FOLDER]);
        adjust(&mut command);
        let process = self.spawn(command);
        process.wait_until("an answer", || http::get(ADDRESS, "/healthz").and_then(http::Reply::ok).is_ok());
        Kubelet { machine: self, process }
    }
}

/// A pod that stops at once when asked. A container's `sh` is its script; its name is `main` and its image the test
/// image unless it says otherwise.
pub fn pod(name: &str, mut spec: Value) -> Value {
    let fields = spec.as_object_mut().unwrap();
    fields.entry("terminationGracePeriodSeconds").or_insert(json!(0));
    let lists = fields.iter_mut().filter(|(field, _)| ["containers", "initContainers"].contains(&field.as_str()));
    for container in lists.flat_map(|(_, list)| list.as_array_mut().unwrap()) {
        let container = container.as_object_mut().unwrap();
        let script = container.remove("sh").unwrap_or(json!("exec sleep 3600"));
        container.entry("command").or_insert(json!(["sh", "-c", script]));
        container.entry("name").or_insert(json!("main"));
        container.entry("image").or_insert(json!(IMAGE));
    }
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
}

impl Kubelet<'_> {
    pub fn process(&self) -> &Process {
        &self.process
    }

    /// Writes the manifest that [`pod`] makes.
    pub fn add(&self, name: &str, spec: Value) {
        self.write(name, &pod(name, spec).to_string());
    }

    pub fn write(&self, name: &str, manifest: &str) {
        self.machine.write(format!("{FOLDER}/{name}.yaml"), manifest);
    }

    /// Deletes the manifest, and waits until the pod is gone.
    #[track_caller]
    pub fn remove(&self, name: &str) {
        std::fs::remove_file(self.machine.dir().join(format!("{FOLDER}/{name}.yaml"))).unwrap();
        wait_for(&format!("pod {name} to be gone"), || self.pod(name).map_or(Ok(()), Err));
    }

    /// All pods, with their statuses.
    pub fn pods(&self) -> Vec<Value> {
        items("/pods")
    }

    /// The pod, with its status.
    pub fn pod(&self, name: &str) -> Option<Value> {
        items("/pods").into_iter().find(|pod| pod["metadata"]["name"] == format!("{name}-{NODE_NAME}"))
    }

    /// Waits until the pod's status has this at this JSON pointer, such as `/phase`, and returns the pod.
    #[track_caller]
    pub fn wait_for_status(&self, name: &str, pointer: &str, value: impl Into<Value>) -> Value {
        let value = value.into();
        wait_for(&format!("{pointer} of pod {name} to be {value}"), || match self.pod(name) {
            Some(pod) if pod["status"].pointer(pointer) == Some(&value) => Ok(pod),
            other => Err(other.map(|pod| pod["status"].to_string())),
        })
    }

    /// The pod's recent events, each as `TYPE REASON: MESSAGE`.
    pub fn events(&self, name: &str) -> Vec<String> {
        let mut events = items("/events");
        events.retain(|event| event["involvedObject"]["name"] == format!("{name}-{NODE_NAME}"));
        let line = |event: &Value| {
            let [kind, reason, message] = ["type", "reason", "message"].map(|field| event[field].as_str().unwrap());
            format!("{kind} {reason}: {message}")
        };
        events.iter().map(line).collect()
    }

    /// Waits for an event that contains this text, and returns it.
    #[track_caller]
    pub fn wait_for_event(&self, name: &str, text: &str) -> String {
        wait_for(&format!("the event {text:?} of pod {name}"), || {
            let events = self.events(name);
            events.iter().find(|event| event.contains(text)).cloned().ok_or(events)
        })
    }
}

fn items(path: &str) -> Vec<Value> {
    http::get(ADDRESS, path).and_then(http::Reply::ok).unwrap().json()["items"].as_array().unwrap().clone()
}

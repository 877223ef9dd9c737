//! A standalone kubelet whose pods each share a folder with the test, mounted at `/t`, for signals in both directions.

use std::fs::{self, Permissions};
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use mesolet_integration::{Container, Kubelet, Machine, NODE_NAME, Signal, pod, wait_for};
use serde_json::{Value, json};

/// The end of a script that keeps running, and handles a trapped signal at once.
pub(super) const IDLE: &str = "while :; do sleep 3600 & wait; done";

/// A script that waits for the file `/t/NAME`.
pub(super) fn wait_script(name: &str) -> String {
    format!("until [ -e /t/{name} ]; do sleep 0.1; done")
}

pub(super) fn object(kind: &str, name: &str, data: Value) -> Value {
    let field = if kind == "Secret" { "stringData" } else { "data" };
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, field: data})
}

pub(super) struct KubeletFixture<'m> {
    machine: &'m Machine,
    kubelet: Kubelet<'m>,
}

impl<'m> Deref for KubeletFixture<'m> {
    type Target = Kubelet<'m>;

    fn deref(&self) -> &Kubelet<'m> {
        &self.kubelet
    }
}

impl<'m> KubeletFixture<'m> {
    pub(super) fn start(machine: &'m Machine, flags: &[&str]) -> Self {
        Self { machine, kubelet: machine.start_kubelet(flags) }
    }

    pub(super) fn run(&self, name: &str, spec: Value) {
        self.run_with(pod(name, spec), &[]);
    }

    pub(super) fn run_with(&self, mut pod: Value, objects: &[Value]) {
        let name = pod["metadata"]["name"].as_str().unwrap().to_owned();
        let push = |list: &mut Value, item| match list.as_array_mut() {
            Some(items) => items.push(item),
            None => *list = json!([item]),
        };
        let spec = &mut pod["spec"];
        push(&mut spec["volumes"], json!({"name": "t", "hostPath": {"path": self.folder(&name)}}));
        for list in ["initContainers", "containers"] {
            for container in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
                push(&mut container["volumeMounts"], json!({"name": "t", "mountPath": "/t"}));
            }
        }
        let items = [&[pod], objects].concat();
        self.write(&name, &json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
    }

    /// Deletes the manifest, without waiting.
    pub(super) fn delete(&self, name: &str) {
        fs::remove_file(self.machine.dir().join(format!("static-pods/{name}.yaml"))).unwrap();
    }

    #[track_caller]
    pub(super) fn wait_until_gone(&self, name: &str) {
        wait_for(&format!("pod {name} to be gone"), || self.pod(name).map_or(Ok(()), |pod| Err(pod.to_string())));
    }

    pub(super) fn crash(self) {
        self.process().signal(Signal::SIGKILL);
        self.process().wait();
    }

    pub(super) fn folder(&self, pod: &str) -> PathBuf {
        let folder = self.machine.dir().join("shared").join(pod);
        fs::create_dir_all(&folder).unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
        folder
    }

    pub(super) fn touch(&self, pod: &str, file: &str) {
        fs::write(self.folder(pod).join(file), "").unwrap();
    }

    /// The words in a file of the pod's shared folder, joined by single spaces.
    pub(super) fn read(&self, pod: &str, file: &str) -> String {
        let text = fs::read_to_string(self.folder(pod).join(file)).unwrap_or_default();
        Vec::from_iter(text.split_whitespace()).join(" ")
    }

    #[track_caller]
    pub(super) fn wait_for_file(&self, pod: &str, file: &str, words: &str) {
        wait_for(&format!("{file} of pod {pod} to hold {words:?}"), || {
            let found = self.read(pod, file);
            if found == words { Ok(()) } else { Err(found) }
        });
    }

    /// Waits for a status that has all of `wanted` (see [`contains`]), and returns it.
    #[track_caller]
    pub(super) fn expect(&self, pod: &str, wanted: Value) -> Value {
        wait_for(&format!("the status of pod {pod} to have {wanted}"), || match self.pod(pod) {
            Some(found) if contains(&found["status"], &wanted) => Ok(found["status"].clone()),
            found => Err((found.map(|found| found["status"].to_string()), self.events(pod))),
        })
    }

    /// As [`Self::expect`], for the status of one container.
    #[track_caller]
    pub(super) fn expect_container(&self, pod: &str, container: &str, wanted: Value) -> Value {
        wait_for(&format!("container {container} of pod {pod} to have {wanted}"), || {
            let status = self.pod(pod).unwrap_or_default()["status"].clone();
            let lists = ["initContainerStatuses", "containerStatuses"].map(|list| status[list].as_array());
            let found = lists.into_iter().flatten().flatten().find(|each| each["name"] == container);
            found
                .filter(|found| contains(found, &wanted))
                .cloned()
                .ok_or_else(|| (status.to_string(), self.events(pod)))
        })
    }

    #[track_caller]
    pub(super) fn expect_waiting(&self, pod: &str, container: &str, reason: &str, message: &str) {
        let waiting = json!({"reason": reason, "message": format!("~{message}")});
        self.expect_container(pod, container, json!({"state": {"waiting": waiting}}));
    }

    /// What the container's first run printed, once it has ended.
    #[track_caller]
    pub(super) fn output(&self, pod: &str, container: &str) -> String {
        let ended = self.expect_container(pod, container, json!({"state": {"terminated": {}}}));
        assert_ne!(ended["state"]["terminated"]["reason"], "StartError", "{ended}");
        let path = format!("/var/log/pods/default_{pod}-{NODE_NAME}_{}/{container}/0.log", self.uid(pod));
        let log = fs::read_to_string(path).unwrap();
        Vec::from_iter(log.lines().map(|line| line.splitn(4, ' ').nth(3).unwrap_or_default())).join("\n")
    }

    /// What a script prints in the running container, errors included.
    #[track_caller]
    pub(super) fn exec(&self, pod: &str, container: &str, script: &str) -> String {
        let status = self.expect_container(pod, container, json!({"state": {"running": {}}}));
        let container = Container {
            id: status["containerID"].as_str().unwrap().split_once("://").unwrap().1.to_owned(),
            pod: pod.to_owned(),
            name: container.to_owned(),
            sandbox: false,
            running: true,
            pid: 0,
            labels: Default::default(),
        };
        self.machine.exec(&container, &format!("exec 2>&1; {script}")).stdout.trim_end().to_owned()
    }

    pub(super) fn uid(&self, pod: &str) -> String {
        self.pod(pod).unwrap()["metadata"]["uid"].as_str().unwrap().to_owned()
    }

    /// The pod's containers and sandboxes, as the runtime lists them.
    pub(super) fn containers(&self, pod: &str) -> Vec<Container> {
        self.machine.containers().into_iter().filter(|it| it.pod == format!("{pod}-{NODE_NAME}")).collect()
    }

    pub(super) fn count_events(&self, pod: &str, text: &str) -> usize {
        self.events(pod).iter().filter(|event| event.contains(text)).count()
    }
}

/// Each wanted field is there, each wanted item is somewhere in its list, and `"~text"` is any string that contains it.
fn contains(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (Value::Object(_), Value::Object(fields)) => fields.iter().all(|(name, wanted)| contains(&found[name], wanted)),
        (Value::Array(items), Value::Array(wanted)) => {
            wanted.iter().all(|one| items.iter().any(|item| contains(item, one)))
        }
        (Value::String(text), Value::String(part)) if part.starts_with('~') => text.contains(&part[1..]),
        _ => found == wanted,
    }
}

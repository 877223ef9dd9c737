//! Volumes that come from an API server: claims, and what happens to volumes whose objects are deleted.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use mesolet_integration::{Api, ControlPlane, Kubelet, Machine, Runtime, pod, wait_for};
use serde_json::{Value, json};

struct Node<'m> {
    machine: &'m Machine,
    plane: &'m ControlPlane<'m>,
    api: Api,
}

impl<'m> Node<'m> {
    fn start_kubelet(&self) -> Kubelet<'m> {
        let kubeconfig = self.plane.kubeconfig_for("system:node:node1", Some("system:nodes"));
        self.machine.start_kubelet_with(|command| _ = command.arg("--kubeconfig").arg(kubeconfig))
    }

    /// Makes a local volume that holds `file` and binds a claim to it, both of this name. Returns the volume's path.
    fn claim(&self, name: &str, patch: Value) -> PathBuf {
        let path = self.machine.write(format!("disks/{name}/file"), "kept").parent().unwrap().to_owned();
        let wanted = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}, "volumeName": name});
        let claim = self.api.create("persistentvolumeclaims", &json!({"metadata": {"name": name}, "spec": wanted}));
        let node = patch["node"].as_str().unwrap_or("node1");
        let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
        let volume = json!({"metadata": {"name": name, "annotations": patch["annotations"]}, "spec": {
            "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Mi"}, "local": {"path": path},
            "claimRef": {"namespace": "default", "name": name, "uid": claim.unwrap()["metadata"]["uid"]},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}, "mountOptions": patch["mountOptions"],
        }});
        self.api.create("/api/v1/persistentvolumes", &volume).unwrap();
        self.api
            .merge(&format!("persistentvolumeclaims/{name}/status"), &json!({"status": {"phase": "Bound"}}))
            .unwrap();
        path
    }

    /// Each volume is mounted at `/NAME`.
    fn create(&self, name: &str, volumes: Value, mut spec: Value) {
        let mount = |it: &Value| json!({"name": it["name"], "mountPath": format!("/{}", it["name"].as_str().unwrap())});
        spec["containers"] = json!([{"volumeMounts": Value::from_iter(volumes.as_array().unwrap().iter().map(mount))}]);
        (spec["volumes"], spec["nodeName"], spec["automountServiceAccountToken"]) =
            (volumes, json!("node1"), json!(false));
        self.api.create("pods", &pod(name, spec)).unwrap();
    }

    fn exec(&self, pod: &str, script: &str) -> String {
        let container = self.machine.wait_for_container(pod, "main");
        self.machine.exec(&container, &format!("exec 2>&1; {script}")).stdout.trim_end().to_owned()
    }

    fn wait_for_event(&self, pod: &str, text: &str) {
        wait_for(&format!("the event {text:?} of pod {pod}"), || {
            let events = self.api.list(&format!("events?fieldSelector=involvedObject.name={pod}")).unwrap();
            let lines = Vec::from_iter(events.iter().map(|it| format!("{} {}", it["reason"], it["message"])));
            if lines.iter().any(|line| line.contains(text)) { Ok(()) } else { Err(lines) }
        });
    }

    /// Deletes the pod, and waits until its files are gone.
    fn delete(&self, pod: &str) {
        let uid = self.api.delete(&format!("pods/{pod}"), Some(0)).unwrap()["metadata"]["uid"].take();
        wait_for("the pod's directory to go", || {
            !Path::new("/var/lib/kubelet/pods").join(uid.as_str().unwrap()).exists()
        });
    }
}

fn claimed(name: &str) -> Value {
    json!({"name": name, "persistentVolumeClaim": {"claimName": name}})
}

fn in_group(group: u32) -> Value {
    json!({"securityContext": {"fsGroup": group}})
}

/// Each check starts its own kubelet, and uses names of its own.
#[test]
fn volumes_from_an_api_server_are_mounted() {
    let machine = Machine::start(Runtime::Cri);
    let plane = machine.start_control_plane();
    let node = &Node { machine: &machine, plane: &plane, api: plane.api() };
    machine.check("a local volume has its options, and the group of its first user", || options_and_group(node));
    machine.check("a local volume of another node is refused", || wrong_node(node));
    machine.check("a read-only mount keeps its volume's options, and other mounts stay writable", || read_only(node));
    machine.check("containers restart on volumes whose objects are deleted", || deleted_objects(node));
}

fn options_and_group(node: &Node<'_>) {
    let kubelet = node.start_kubelet();
    let shared = node.claim("shared", json!({"annotations": {"pv.beta.kubernetes.io/gid": "77"}}));
    let sealed = node.claim("sealed", json!({"mountOptions": ["ro", "noexec,nosuid", "discard"]}));
    let bottom = crate::pods::nest(&shared, 60_000);
    let group = |volume: &Path| fs::metadata(volume.join("file")).unwrap().gid();
    node.create("first", json!([claimed("shared"), claimed("sealed")]), in_group(2000));
    assert_eq!(node.exec("first", "touch /sealed/f"), "touch: /sealed/f: Read-only file system");
    let options = node.exec("first", "grep ' /sealed ' /proc/mounts");
    assert!(options.contains(" ro,nosuid,noexec"), "{options}");
    assert_eq!(node.exec("first", "id -G | xargs -n1 | grep -x 77"), "77");
    assert_eq!((group(&shared), bottom.metadata().unwrap().gid(), group(&sealed)), (2000, 2000, 0));
    node.wait_for_event("first", "discard");

    drop(kubelet);
    let _kubelet = node.start_kubelet();
    node.create("second", json!([claimed("shared")]), in_group(3000));
    assert_eq!(node.exec("second", "stat -c %g /shared/file"), "2000");
    node.wait_for_event("second", "AlreadyMountedVolume");
    ["first", "second"].iter().for_each(|pod| node.delete(pod));
    node.create("third", json!([claimed("shared")]), in_group(3000));
    assert_eq!(node.exec("third", "stat -c %g /shared/file; cat /shared/file"), "3000\nkept");
    assert!(sealed.join("file").exists());
}

fn wrong_node(node: &Node<'_>) {
    let _kubelet = node.start_kubelet();
    node.claim("elsewhere", json!({"node": "node2"}));
    node.create("misplaced", json!([claimed("elsewhere")]), json!({}));
    node.wait_for_event("misplaced", "NodeAffinity check failed");
}

fn read_only(node: &Node<'_>) {
    let _kubelet = node.start_kubelet();
    node.claim("docs", json!({"mountOptions": ["noexec"]}));
    let mounts = json!([
        {"name": "docs", "mountPath": "/whole", "readOnly": true},
        {"name": "docs", "mountPath": "/part", "readOnly": true, "subPath": "part"},
        {"name": "docs", "mountPath": "/writable"},
    ]);
    let spec = json!({"nodeName": "node1", "automountServiceAccountToken": false, "volumes": [claimed("docs")],
            "containers": [{"volumeMounts": mounts}]});
    node.api.create("pods", &pod("reader", spec)).unwrap();
    for (path, expected) in [("/whole", " ro,noexec"), ("/part", " ro,noexec"), ("/writable", " rw,noexec")] {
        let options = node.exec("reader", &format!("grep ' {path} ' /proc/mounts"));
        assert!(options.contains(expected), "{options}");
    }
    assert_eq!(node.exec("reader", "cat /whole/file"), "kept");
    node.delete("reader");
}

fn deleted_objects(node: &Node<'_>) {
    let kubelet = node.start_kubelet();
    let objects = [("secrets", "stringData"), ("configmaps", "data"), ("serviceaccounts", "unused")];
    let create = |(kind, field): (&str, &str), text: &str| {
        node.api.create(kind, &json!({"metadata": {"name": "o"}, field: {"k": text}})).unwrap();
    };
    objects.into_iter().for_each(|object| create(object, "old"));
    node.claim("data", json!({"mountOptions": ["noexec"]}));
    let host = node.machine.write("host/file", "").parent().unwrap().to_owned();
    let volumes = json!([
        {"name": "secret", "secret": {"secretName": "o"}},
        {"name": "map", "configMap": {"name": "o"}},
        {"name": "token", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}},
        {"name": "host", "hostPath": {"path": host, "type": "Directory"}},
        claimed("data"),
    ]);
    node.create("p", volumes, json!({"serviceAccountName": "o", "imagePullSecrets": [{"name": "o"}]}));
    let show = "cat /secret/k /map/k /data/file /token/t";
    let (before, first) = (node.exec("p", show), node.machine.wait_for_container("p", "main"));
    assert!(before.starts_with("oldoldkeptey"), "{before}");

    drop(kubelet);
    objects.iter().for_each(|(kind, _)| _ = node.api.delete(&format!("{kind}/o"), None).unwrap());
    node.api.delete("/api/v1/persistentvolumes/data", None).unwrap();
    node.api.merge("/api/v1/persistentvolumes/data", &json!({"metadata": {"finalizers": null}})).unwrap();
    fs::rename(&host, host.with_extension("moved")).unwrap();
    let _kubelet = node.start_kubelet();
    node.machine.kill(&first);
    wait_for("a new container", || node.machine.wait_for_container("p", "main").id != first.id);
    assert_eq!(node.exec("p", show), before);
    node.wait_for_event("p", "failed to fetch token");

    // The API server takes no ephemeral container without the account.
    create(objects[2], "");
    let debugger = json!({"name": "debugger", "image": mesolet_integration::IMAGE, "command": ["sleep", "3600"]});
    node.api.merge("pods/p/ephemeralcontainers", &json!({"spec": {"ephemeralContainers": [debugger]}})).unwrap();
    node.machine.wait_for_container("p", "debugger");
    create(objects[0], "new");
    wait_for("the volume to follow its Secret again", || node.exec("p", "cat /secret/k") == "new");
}

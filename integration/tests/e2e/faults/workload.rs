//! The pods. Each writes its start in a ledger outside the cluster, so a second start cannot go unseen.

use std::collections::BTreeMap;
use std::fs;

use mesolet_integration::{pod, wait_for};
use serde_json::{Value, json};

use super::rig::{AGENTS, Rig};
use super::witness;

/// One pod on each agent, behind a Service. Each is a StatefulSet's, so its name must never run twice at once.
pub(super) const STANDING: [&str; 2] = ["running-0", "bystander-0"];
pub(super) const STANDING_PORTS: [u16; 2] = [30080, 30081];
pub(super) const NEWCOMER_PORT: u16 = 30082;

pub(super) const SERVE: &str = "trap 'exit 0' TERM; httpd -p 8080 -h /about; started; sleep 86400 & wait";
/// Exits with 7 once it is released.
pub(super) const EXIT: &str = "trap 'exit 0' TERM; started; held; exit 7";
/// Takes SIGTERM, and exits only once it is released.
pub(super) const LINGER: &str = "trap 'note stopping; held; exit 0' TERM; started; sleep 86400 & wait";

const PRELUDE: &str = r#"note() { echo "$1 $NAME $ID $NODE" >>/ledger/lines; }; started() { note started; }
held() { while [ -e /ledger/hold ]; do sleep 0.2; done; }"#;

/// Its label `app` is its name up to the first dash. It serves its annotation `mark` as `/mark`.
pub(super) fn manifest(rig: &Rig, name: &str, script: &str) -> Value {
    let field = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let mark = json!({"path": "mark", "fieldRef": {"fieldPath": "metadata.annotations['mark']"}});
    let spec = json!({
        "terminationGracePeriodSeconds": 600,
        "imagePullSecrets": [{"name": "registry"}],
        "volumes": [
            {"name": "ledger", "hostPath": {"path": rig.machine.dir().join("ledger")}},
            {"name": "about", "downwardAPI": {"items": [mark]}},
        ],
        "containers": [{
            "sh": format!("{PRELUDE}\n{script}"),
            "env": [field("NAME", "metadata.name"), field("ID", "metadata.uid"), field("NODE", "spec.nodeName")],
            "volumeMounts": [{"name": "ledger", "mountPath": "/ledger"}, {"name": "about", "mountPath": "/about"}],
        }],
    });
    let mut manifest = pod(name, spec);
    manifest["metadata"]["labels"] = json!({"app": name.split('-').next()});
    manifest
}

pub(super) fn pinned(mut manifest: Value, agent: &str) -> Value {
    manifest["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": agent});
    manifest
}

pub(super) fn install(rig: &Rig) {
    rig.machine.write("ledger/lines", "");
    let create = |path, object: Value| _ = wait_for(path, || rig.api.create(path, &object));
    let credentials = json!({".dockerconfigjson": rig.registry.docker_config()});
    create(
        "secrets",
        json!({"metadata": {"name": "registry"}, "type": "kubernetes.io/dockerconfigjson", "stringData": credentials}),
    );
    for (name, port) in [("running", STANDING_PORTS[0]), ("bystander", STANDING_PORTS[1]), ("launching", NEWCOMER_PORT)]
    {
        let ports = json!([{"port": 80, "targetPort": 8080, "nodePort": port}]);
        let spec =
            json!({"type": "NodePort", "externalTrafficPolicy": "Local", "selector": {"app": name}, "ports": ports});
        create("services", json!({"metadata": {"name": name}, "spec": spec}));
    }
    cordon(rig, AGENTS[1], true);
    let mut bystander = pinned(manifest(rig, "bystander", SERVE), AGENTS[1]);
    bystander["spec"]["tolerations"] = json!([{"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}]);
    for mut pod in [manifest(rig, "running", SERVE), bystander] {
        let labels = pod["metadata"]["labels"].take();
        pod["spec"]["containers"][0]["readinessProbe"] =
            json!({"tcpSocket": {"port": 8080}, "periodSeconds": 2, "timeoutSeconds": 10});
        let template = json!({"metadata": {"labels": labels}, "spec": pod["spec"]});
        let spec = json!({"selector": {"matchLabels": labels}, "template": template});
        create(
            "/apis/apps/v1/namespaces/default/statefulsets",
            json!({"metadata": {"name": labels["app"]}, "spec": spec}),
        );
    }
    come_home(rig);
}

/// The bystander's own pod tolerates it.
pub(super) fn cordon(rig: &Rig, agent: &str, on: bool) {
    let patch = json!({"spec": {"unschedulable": on}});
    wait_for("the cordon", || rig.api.merge(&format!("/api/v1/nodes/{agent}"), &patch));
}

/// Brings each standing pod to its own agent, and waits until a change of it shows there, through the Service, and until
/// the other agent reaches its address. So the node's watch, its volumes, its kube-proxy and the routes all work.
pub(super) fn come_home(rig: &Rig) {
    cordon(rig, AGENTS[1], true);
    let mark = format!("mark-{}", rig.next_serial());
    for ((name, agent), port) in STANDING.into_iter().zip(AGENTS).zip(STANDING_PORTS) {
        let (path, address) = (format!("pods/{name}"), format!("{}:{port}", rig.host(agent).address));
        wait_for(&format!("{name} to serve its new mark on {agent}"), || {
            let pod = rig.api.get(&path)?;
            if pod["spec"]["nodeName"].as_str().is_some_and(|node| node != agent) {
                rig.api.delete(&path, None)?;
            } else if pod["metadata"]["annotations"]["mark"] != mark {
                rig.api.merge(&path, &json!({"metadata": {"annotations": {"mark": mark}}}))?;
            }
            let served = witness::fetch(&address);
            let done = served.as_ref().is_ok_and(|served| served.ends_with(&mark));
            done.then_some(()).ok_or_else(|| std::io::Error::other(format!("{served:?}; {}", pod["status"])))
        });
    }
    for (name, peer) in STANDING.into_iter().zip(AGENTS.into_iter().rev()) {
        wait_for(&format!("{peer} to reach {name}"), || {
            let pod = rig.api.get(&format!("pods/{name}"))?;
            let ip = pod["status"]["podIP"].as_str().ok_or_else(|| std::io::Error::other(pod["status"].to_string()))?;
            rig.host(peer).in_network(|| witness::fetch(&format!("{ip}:8080")))
        });
    }
}

/// After a cut, kube-proxy may learn seconds late that a pod was unready, and refuse requests until its next sync. Once it
/// serves a new Service, it has heard all that came before.
pub(super) fn wait_for_kube_proxies(rig: &Rig) {
    let name = format!("newest-{}", rig.next_serial());
    let spec = json!({"type": "NodePort", "selector": {"app": "bystander"}, "ports": [{"port": 8080}]});
    let service =
        wait_for("a Service", || rig.api.create("services", &json!({"metadata": {"name": name}, "spec": spec})));
    for agent in AGENTS {
        let address = format!("{}:{}", rig.host(agent).address, service["spec"]["ports"][0]["nodePort"]);
        wait_for(&format!("{agent} to serve a new Service"), || witness::fetch(&address));
    }
    wait_for("its deletion", || rig.api.delete(&format!("services/{name}"), None));
}

pub(super) fn hold(rig: &Rig) {
    rig.machine.write("ledger/hold", "");
}

pub(super) fn release(rig: &Rig) {
    _ = fs::remove_file(rig.machine.dir().join("ledger/hold"));
}

/// Each line is `WORD NAME UID NODE`.
pub(super) fn ledger(rig: &Rig) -> Vec<String> {
    let text = fs::read_to_string(rig.machine.dir().join("ledger/lines")).unwrap_or_default();
    text.lines().map(str::to_owned).collect()
}

/// `word` is `starting`, `started` or `stopping`.
pub(super) fn has_noted(rig: &Rig, word: &str, name: &str) -> bool {
    ledger(rig).iter().any(|line| line.starts_with(&format!("{word} {name} ")))
}

/// For each pod, by name and UID, the agent of each of its starts.
pub(super) fn starts(rig: &Rig) -> BTreeMap<(String, String), Vec<String>> {
    let mut starts = BTreeMap::<_, Vec<_>>::new();
    for line in ledger(rig) {
        if let ["started", name, uid, agent] = *Vec::from_iter(line.split(' ')) {
            starts.entry((name.to_owned(), uid.to_owned())).or_default().push(agent.to_owned());
        }
    }
    starts
}

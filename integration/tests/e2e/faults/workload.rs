//! The test pods. Each appends its start to the ledger, a file outside the cluster, so that a second start is detected.

use std::collections::BTreeMap;
use std::fs;

use mesolet_integration::{pod, wait_for};
use serde_json::{Value, json};

use super::monitor;
use super::testbed::{AGENTS, Testbed};

/// One pod on each agent, behind a Service. Each is a StatefulSet's, so its name must never run twice at once.
pub(super) const SERVICE_PODS: [&str; 2] = ["running-0", "bystander-0"];
pub(super) const SERVICE_PORTS: [u16; 2] = [30080, 30081];
pub(super) const NEW_POD_PORT: u16 = 30082;

pub(super) const SERVE: &str = "trap 'exit 0' TERM; httpd -p 8080 -h /about; started; sleep 86400 & wait";
/// Exits with 7 once it is released.
pub(super) const EXIT_ON_RELEASE: &str = "trap 'exit 0' TERM; started; held; exit 7";
/// Takes SIGTERM, and exits only once it is released.
pub(super) const STOP_SLOWLY: &str = "trap 'note stopping; held; exit 0' TERM; started; sleep 86400 & wait";

const PRELUDE: &str = r#"note() { echo "$1 $NAME $ID $NODE" >>/ledger/lines; }; started() { note started; }
held() { while [ -e /ledger/hold ]; do sleep 0.2; done; }"#;

/// A pod whose label `app` is its name up to the first dash. It serves its annotation `mark` as `/mark`.
pub(super) fn manifest(testbed: &Testbed, name: &str, script: &str) -> Value {
    let field = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let mark = json!({"path": "mark", "fieldRef": {"fieldPath": "metadata.annotations['mark']"}});
    let spec = json!({
        "terminationGracePeriodSeconds": 600,
        "imagePullSecrets": [{"name": "registry"}],
        "volumes": [
            {"name": "ledger", "hostPath": {"path": testbed.machine.dir().join("ledger")}},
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

pub(super) fn install(testbed: &Testbed) {
    testbed.machine.write("ledger/lines", "");
    let create = |path, object: Value| _ = wait_for(path, || testbed.api.create(path, &object));
    let credentials = json!({".dockerconfigjson": testbed.registry.docker_config()});
    create(
        "secrets",
        json!({"metadata": {"name": "registry"}, "type": "kubernetes.io/dockerconfigjson", "stringData": credentials}),
    );
    for (name, port) in [("running", SERVICE_PORTS[0]), ("bystander", SERVICE_PORTS[1]), ("launching", NEW_POD_PORT)] {
        let ports = json!([{"port": 80, "targetPort": 8080, "nodePort": port}]);
        let spec =
            json!({"type": "NodePort", "externalTrafficPolicy": "Local", "selector": {"app": name}, "ports": ports});
        create("services", json!({"metadata": {"name": name}, "spec": spec}));
    }
    cordon(testbed, AGENTS[1], true);
    let mut bystander = pinned(manifest(testbed, "bystander", SERVE), AGENTS[1]);
    bystander["spec"]["tolerations"] = json!([{"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}]);
    for mut pod in [manifest(testbed, "running", SERVE), bystander] {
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
    restore_service_pods(testbed);
}

/// The pod `bystander-0` tolerates a cordon.
pub(super) fn cordon(testbed: &Testbed, agent: &str, on: bool) {
    let patch = json!({"spec": {"unschedulable": on}});
    wait_for("the cordon", || testbed.api.merge(&format!("/api/v1/nodes/{agent}"), &patch));
}

/// Brings each service pod to its own agent, and waits until a change of it shows there, through the Service, and until
/// the other agent reaches its address. So the node's watch, its volumes, its kube-proxy and the routes all work.
pub(super) fn restore_service_pods(testbed: &Testbed) {
    cordon(testbed, AGENTS[1], true);
    let mark = format!("mark-{}", testbed.next_serial());
    for ((name, agent), port) in SERVICE_PODS.into_iter().zip(AGENTS).zip(SERVICE_PORTS) {
        let (path, address) = (format!("pods/{name}"), format!("{}:{port}", testbed.host(agent).address));
        wait_for(&format!("{name} to serve its new mark on {agent}"), || {
            let pod = testbed.api.get(&path)?;
            if pod["spec"]["nodeName"].as_str().is_some_and(|node| node != agent) {
                testbed.api.delete(&path, None)?;
            } else if pod["metadata"]["annotations"]["mark"] != mark {
                testbed.api.merge(&path, &json!({"metadata": {"annotations": {"mark": mark}}}))?;
            }
            let served = monitor::fetch(&address);
            let done = served.as_ref().is_ok_and(|served| served.ends_with(&mark));
            done.then_some(()).ok_or_else(|| std::io::Error::other(format!("{served:?}; {}", pod["status"])))
        });
    }
    for (name, peer) in SERVICE_PODS.into_iter().zip(AGENTS.into_iter().rev()) {
        wait_for(&format!("{peer} to reach {name}"), || {
            let pod = testbed.api.get(&format!("pods/{name}"))?;
            let ip = pod["status"]["podIP"].as_str().ok_or_else(|| std::io::Error::other(pod["status"].to_string()))?;
            testbed.host(peer).in_network(|| monitor::fetch(&format!("{ip}:8080")))
        });
    }
}

/// After a cut, kube-proxy may learn seconds late that a pod was unready, and refuse requests until its next sync. Once
/// it serves a new Service, it has processed all earlier changes.
pub(super) fn wait_for_kube_proxies(testbed: &Testbed) {
    let name = format!("newest-{}", testbed.next_serial());
    let spec = json!({"type": "NodePort", "selector": {"app": "bystander"}, "ports": [{"port": 8080}]});
    let service =
        wait_for("a Service", || testbed.api.create("services", &json!({"metadata": {"name": name}, "spec": spec})));
    for agent in AGENTS {
        let address = format!("{}:{}", testbed.host(agent).address, service["spec"]["ports"][0]["nodePort"]);
        wait_for(&format!("{agent} to serve a new Service"), || monitor::fetch(&address));
    }
    wait_for("its deletion", || testbed.api.delete(&format!("services/{name}"), None));
}

pub(super) fn hold(testbed: &Testbed) {
    testbed.machine.write("ledger/hold", "");
}

pub(super) fn release(testbed: &Testbed) {
    _ = fs::remove_file(testbed.machine.dir().join("ledger/hold"));
}

/// Each line is `STATE NAME UID NODE`.
pub(super) fn ledger(testbed: &Testbed) -> Vec<String> {
    let text = fs::read_to_string(testbed.machine.dir().join("ledger/lines")).unwrap_or_default();
    text.lines().map(str::to_owned).collect()
}

/// `state` is `starting`, `started` or `stopping`.
pub(super) fn has_recorded(testbed: &Testbed, state: &str, name: &str) -> bool {
    ledger(testbed).iter().any(|line| line.starts_with(&format!("{state} {name} ")))
}

/// For each pod, by name and UID, the agent of each of its starts.
pub(super) fn starts(testbed: &Testbed) -> BTreeMap<(String, String), Vec<String>> {
    let mut starts = BTreeMap::<_, Vec<_>>::new();
    for line in ledger(testbed) {
        if let ["started", name, uid, agent] = *Vec::from_iter(line.split(' ')) {
            starts.entry((name.to_owned(), uid.to_owned())).or_default().push(agent.to_owned());
        }
    }
    starts
}

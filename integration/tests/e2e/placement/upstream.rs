//! The real kube-scheduler, made to show which nodes it finds feasible: it passes just those to an extender, which
//! records them and refuses them all.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::Json;
use mesolet_daemon::{http, tls};
use mesolet_integration::{ControlPlane, Machine, Process, wait_for};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

const ADMINS: Option<&str> = Some("system:masters");
const EXTENDER: &str = "127.0.0.1:8888";

type Feasible = Arc<Mutex<BTreeMap<String, Vec<String>>>>;

pub(super) struct Upstream<'m> {
    client: reqwest::Client,
    runtime: Runtime,
    /// By the pod's name.
    feasible: Feasible,
    _scheduler: Process,
    plane: ControlPlane<'m>,
}

impl<'m> Upstream<'m> {
    pub(super) fn start(machine: &'m Machine) -> Self {
        // No controller runs here to make accounts, or to lift the taints and finalizers that admission would add.
        let plane = machine.start_control_plane_with(&[
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition,StorageObjectInUseProtection",
        ]);
        let (runtime, feasible) = (Runtime::new().unwrap(), Feasible::default());
        Self::serve_extender(&runtime, feasible.clone());
        let config = json!({
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": plane.kubeconfig_for("scheduler", ADMINS), "qps": 5000, "burst": 5000},
            "leaderElection": {"leaderElect": false},
            "extenders": [{"urlPrefix": format!("http://{EXTENDER}"), "filterVerb": "filter", "nodeCacheCapable": true}],
        });
        let config = machine.write("scheduler.json", config.to_string());
        let scheduler =
            machine.spawn(machine.command("kube-scheduler").arg("--secure-port=0").arg("--config").arg(config));
        let (cert, key) = plane.certificate_for("test", ADMINS, &[]);
        let tls = tls::Files { ca: Some(plane.ca_file()), cert: Some(cert), key: Some(key) }.client_config().unwrap();
        Self { client: http::client_with(tls).build().unwrap(), runtime, feasible, _scheduler: scheduler, plane }
    }

    fn serve_extender(runtime: &Runtime, feasible: Feasible) {
        let filter = async move |Json(call): Json<Value>| {
            let (pod, nodes) = (call["Pod"]["metadata"]["name"].as_str().unwrap(), call["NodeNames"].clone());
            feasible.lock().unwrap().entry(pod.to_owned()).or_insert(serde_json::from_value(nodes).unwrap());
            Json(json!({"NodeNames": []}))
        };
        let listener = runtime.block_on(tokio::net::TcpListener::bind(EXTENDER)).unwrap();
        runtime.spawn(axum::serve(listener, axum::Router::new().fallback(filter)).into_future());
    }

    fn try_call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<String, String> {
        self.runtime.block_on(async {
            let request = self.client.request(method, self.plane.url() + path);
            let request = if let Some(body) = body { request.json(body) } else { request };
            let response = request.send().await.map_err(|error| error.to_string())?;
            let (is_success, text) = (response.status().is_success(), response.text().await.unwrap_or_default());
            if is_success { Ok(text) } else { Err(text) }
        })
    }

    /// Gives the object as the API server now has it.
    #[track_caller]
    pub(super) fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Value {
        serde_json::from_str(&self.try_call(method, path, body).unwrap()).unwrap()
    }

    #[track_caller]
    pub(super) fn create(&self, path: &str, object: &Value) -> Value {
        self.call(Method::POST, path, Some(object))
    }

    /// The pod as stored, its feasible nodes, and the reasons against the others.
    pub(super) fn filter(&self, pod: &Value) -> (Value, Vec<String>, String) {
        let stored = self.create(&pods_of(pod), pod);
        let name = stored["metadata"]["name"].as_str().unwrap();
        let path = format!("{}/{name}", pods_of(pod));
        let message =
            || Some(self.call(Method::GET, &path, None)["status"]["conditions"][0]["message"].as_str()?.to_owned());
        let reasons = wait_for("kube-scheduler's decision", message);
        self.call(Method::DELETE, &path, None);
        let mut nodes = self.feasible.lock().unwrap().remove(name).unwrap_or_default();
        nodes.sort();
        (stored, nodes, reasons)
    }
}

pub(super) fn pods_of(pod: &Value) -> String {
    format!("/api/v1/namespaces/{}/pods", pod["metadata"]["namespace"].as_str().unwrap())
}

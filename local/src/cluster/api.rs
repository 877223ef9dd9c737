//! The administrator's requests to the cluster's API server.

use std::path::Path;
use std::time::Duration;

use mesolet_daemon::{http, tls};
use serde_json::{Value, json};

use super::control_plane::KUBELET_CLIENT;
use super::parts::{DNS_SERVICE, DNS_USER};
use super::plan::Plan;
use crate::Error;

const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Api {
    client: reqwest::Client,
    url: String,
}

impl Api {
    pub(super) fn new(dir: &Path, plan: &Plan) -> Result<Self, Error> {
        let file = |name| Some(dir.join("pki").join(name));
        let damaged = |cause: String| Error::Damaged { path: dir.join("pki"), cause };
        let files = tls::Files { ca: file("ca.crt"), cert: file("admin.crt"), key: file("admin.key") };
        let settings = files.client_config().map_err(|cause| damaged(cause.to_string()))?;
        let client = http::client_with(settings).timeout(TIMEOUT).build().map_err(|it| damaged(http::cause(&it)))?;
        Ok(Self { client, url: format!("https://{}:{}", plan.control_address(), plan.ports.api_server) })
    }

    /// `null` if the answer is not JSON.
    pub(super) async fn get(&self, path: &str) -> Result<Value, String> {
        send(self.client.get(format!("{}{path}", self.url))).await
    }

    pub(super) async fn delete(&self, path: &str) -> Result<(), String> {
        send(self.client.delete(format!("{}{path}", self.url))).await.map(drop)
    }

    /// Another part's plain readiness check.
    pub(super) async fn probe(&self, address: &str, path: &str) -> Result<(), String> {
        send(self.client.get(format!("http://{address}{path}"))).await.map(drop)
    }

    /// The roles of the scheduler, of DNS and of the API server at kubelets, and the Service of DNS.
    pub(super) async fn furnish(&self, plan: &Plan) -> Result<(), String> {
        let shipped = serde_saphyr::from_multiple(include_str!("../../../deploy/rbac.yaml"));
        let shipped: Vec<Value> = shipped.map_err(|cause| cause.to_string())?;
        for object in shipped.into_iter().chain(own_objects(plan)) {
            let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
            let version = text("/apiVersion").unwrap_or_default();
            let path = format!(
                "/{}/{version}{}/{}s/{}?fieldManager=mesolet-local&force=true",
                if version == "v1" { "api" } else { "apis" },
                text("/metadata/namespace").map(|it| format!("/namespaces/{it}")).unwrap_or_default(),
                text("/kind").unwrap_or_default().to_lowercase(),
                text("/metadata/name").unwrap_or_default(),
            );
            let request = self.client.patch(format!("{}{path}", self.url)).body(object.to_string());
            send(request.header("content-type", "application/apply-patch+yaml")).await?;
        }
        Ok(())
    }

    /// Each Node's name, with what keeps pods from running there, if anything does.
    pub(super) async fn nodes(&self) -> Result<Vec<(String, Option<&'static str>)>, String> {
        fn items(list: &Value) -> impl Iterator<Item = &Value> {
            list.as_array().into_iter().flatten()
        }
        let list = self.get("/api/v1/nodes").await?;
        let describe = |node: &Value| {
            let ready = items(&node["status"]["conditions"]).any(|it| it["type"] == "Ready" && it["status"] == "True");
            let lagging = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];
            let tainted = items(&node["spec"]["taints"]).any(|it| lagging.iter().any(|&key| it["key"] == key));
            let lack = if !ready || tainted {
                Some("not ready")
            } else {
                node["spec"]["podCIDR"].is_null().then_some("no pod range")
            };
            (node["metadata"]["name"].as_str().unwrap_or_default().to_owned(), lack)
        };
        Ok(items(&list["items"]).map(describe).collect())
    }
}

async fn send(request: reqwest::RequestBuilder) -> Result<Value, String> {
    let response = request.send().await.map_err(|error| http::cause(&error))?;
    let (status, path) = (response.status(), response.url().path().to_owned());
    let text = response.text().await.map_err(|error| http::cause(&error))?;
    let body: Value = serde_json::from_str(&text).unwrap_or_default();
    if status.is_success() {
        return Ok(body);
    }
    let failing = text.lines().find(|line| !line.starts_with("[+]"));
    Err(format!("{path}: {status}: {}", body["message"].as_str().or(failing).unwrap_or_default()))
}

fn own_objects(plan: &Plan) -> [Value; 5] {
    const RBAC: &str = "rbac.authorization.k8s.io";
    let binding = |user: &str, role: &str| {
        json!({
            "apiVersion": format!("{RBAC}/v1"), "kind": "ClusterRoleBinding", "metadata": {"name": user},
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
            "subjects": [{"apiGroup": RBAC, "kind": "User", "name": user}],
        })
    };
    let ports =
        |port: u16| json!([{"name": "dns", "port": port, "protocol": "UDP"}, {"name": "dns-tcp", "port": port}]);
    [
        binding(KUBELET_CLIENT, "system:kubelet-api-admin"),
        binding(DNS_USER, DNS_USER),
        json!({
            "apiVersion": format!("{RBAC}/v1"), "kind": "ClusterRole", "metadata": {"name": DNS_USER},
            "rules": [
                {"apiGroups": [""], "resources": ["endpoints", "namespaces", "pods", "services"], "verbs": ["list", "watch"]},
                {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]},
            ],
        }),
        json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "kube-system", "name": "kube-dns"},
            "spec": {"clusterIP": DNS_SERVICE, "ports": ports(53)},
        }),
        json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
            "metadata": {"namespace": "kube-system", "name": "kube-dns", "labels": {
                "kubernetes.io/service-name": "kube-dns", "endpointslice.kubernetes.io/managed-by": "mesolet-local",
            }},
            "addressType": "IPv4", "ports": ports(plan.ports.dns), "endpoints": [{"addresses": [plan.control_address()]}],
        }),
    ]
}

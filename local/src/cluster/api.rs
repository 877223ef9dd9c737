//! The administrator's requests to the cluster's API server.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use mesolet_controlplane::Addon;
use mesolet_daemon::{http, tls};
use reqwest::StatusCode;
use serde_json::Value;

use super::spec::ClusterSpec;
use crate::Error;

const TIMEOUT: Duration = Duration::from_secs(10);
/// The node controller removes these taints some time after a Node has become Ready.
const NOT_READY_TAINTS: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

#[derive(Debug, thiserror::Error)]
pub(super) enum RequestError {
    #[error("{}", http::cause(.0))]
    Transport(#[from] reqwest::Error),
    #[error("{path}: {status}: {message}")]
    Status { path: String, status: StatusCode, message: String },
}

/// Whether pods can run on a Node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NodeReadiness {
    Ready,
    NotReady,
    NoPodCidr,
}

impl NodeReadiness {
    fn of(node: &Value) -> Self {
        let ready = items(&node["status"]["conditions"]).any(|it| it["type"] == "Ready" && it["status"] == "True");
        let tainted = items(&node["spec"]["taints"]).any(|it| NOT_READY_TAINTS.iter().any(|&key| it["key"] == key));
        match node["spec"]["podCIDR"] {
            _ if !ready || tainted => Self::NotReady,
            Value::Null => Self::NoPodCidr,
            _ => Self::Ready,
        }
    }

    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::NotReady => "not ready",
            Self::NoPodCidr => "no pod range",
        }
    }
}

pub(super) struct AdminClient {
    client: reqwest::Client,
    url: String,
}

impl AdminClient {
    pub(super) fn new(dir: &Path, spec: &ClusterSpec) -> Result<Self, Error> {
        let pki = dir.join("pki");
        let file = |name| Some(pki.join(name));
        let files = tls::Files { ca: file("ca.crt"), cert: file("admin.crt"), key: file("admin.key") };
        let config = files.client_config().map_err(Error::damaged(&pki))?;
        let client = http::client_with(config).timeout(TIMEOUT).build();
        let client = client.map_err(RequestError::from).map_err(Error::damaged(&pki))?;
        Ok(Self { client, url: format!("https://{}", spec.control_port(spec.ports.api_server)) })
    }

    /// Returns `null` if the response is not JSON.
    pub(super) async fn get(&self, path: &str) -> Result<Value, RequestError> {
        send(self.client.get(format!("{}{path}", self.url))).await
    }

    pub(super) async fn delete(&self, path: &str) -> Result<Value, RequestError> {
        send(self.client.delete(format!("{}{path}", self.url))).await
    }

    /// Requests another part's readiness endpoint, over plain HTTP.
    pub(super) async fn probe(&self, address: &str, path: &str) -> Result<Value, RequestError> {
        send(self.client.get(format!("http://{address}{path}"))).await
    }

    pub(super) async fn apply(&self, addons: &[Addon]) -> Result<(), RequestError> {
        for Addon { path, object } in addons {
            let request = self.client.patch(format!("{}{path}", self.url)).body(object.to_string());
            send(request.header("content-type", "application/apply-patch+yaml")).await?;
        }
        Ok(())
    }

    /// The name and state of each Node.
    pub(super) async fn nodes(&self) -> Result<BTreeMap<String, NodeReadiness>, RequestError> {
        let list = self.get("/api/v1/nodes").await?;
        let name = |node: &Value| node["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        Ok(items(&list["items"]).map(|node| (name(node), NodeReadiness::of(node))).collect())
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

async fn send(request: reqwest::RequestBuilder) -> Result<Value, RequestError> {
    let response = request.send().await?;
    let (status, path) = (response.status(), response.url().path().to_owned());
    let text = response.text().await?;
    let body: Value = serde_json::from_str(&text).unwrap_or_default();
    if status.is_success() {
        return Ok(body);
    }
    // `/readyz` lists its checks, and marks those that passed with "[+]".
    let failed_check = text.lines().find(|line| !line.starts_with("[+]"));
    let message = body["message"].as_str().or(failed_check).unwrap_or_default().to_owned();
    Err(RequestError::Status { path, status, message })
}

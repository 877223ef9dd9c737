//! The administrator's requests to the cluster's API server.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use mesolet_controlplane::Addon;
use mesolet_daemon::{http, tls};
use reqwest::StatusCode;
use serde_json::Value;

use super::spec::ClusterSpec;
use crate::Error;

const TIMEOUT: Duration = Duration::from_secs(10);
/// The node controller removes these taints some time after a Node has become Ready.
const NOT_READY_TAINTS: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];
/// The words in which kubelets and CRI runtimes report it. The condition's reason is the same for every cause.
const NO_CNI_NETWORK: &str = "cni plugin not initialized";

#[derive(Debug, thiserror::Error)]
pub(super) enum RequestError {
    #[error("{}", http::cause(.0))]
    Transport(#[from] reqwest::Error),
    #[error("{path}: {status}: {message}")]
    Status { path: String, status: StatusCode, message: String },
}

/// Whether pods can run on a Node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum NodeReadiness {
    Ready,
    /// With the message of its `Ready` condition.
    NotReady(String),
    /// Its status is that of a kubelet from before its host started.
    Stale,
    Tainted,
    NoPodCidr,
}

impl NodeReadiness {
    fn of(node: &Value, host_started: Option<Timestamp>) -> Self {
        let ready = items(&node["status"]["conditions"]).find(|it| it["type"] == "Ready").unwrap_or(&Value::Null);
        let heartbeat = ready["lastHeartbeatTime"].as_str().and_then(|time| time.parse::<Timestamp>().ok());
        // The API server keeps only whole seconds.
        let is_old = heartbeat.map(Timestamp::as_second) < host_started.map(Timestamp::as_second);
        if ready["status"] != "True" {
            Self::NotReady(ready["message"].as_str().unwrap_or("not ready").to_owned())
        } else if is_old && ready["reason"] == "KubeletReady" {
            Self::Stale
        } else if items(&node["spec"]["taints"]).any(|it| NOT_READY_TAINTS.iter().any(|&key| it["key"] == key)) {
            Self::Tainted
        } else if node["spec"]["podCIDR"].is_null() {
            Self::NoPodCidr
        } else {
            Self::Ready
        }
    }

    /// Whether there is nothing more to wait for. Only a running cluster can be given its CNI network.
    pub(super) fn is_started(&self) -> bool {
        matches!(self, Self::NotReady(message) if message.contains(NO_CNI_NETWORK)) || *self == Self::Ready
    }

    pub(super) fn as_str(&self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::NotReady(_) | Self::Stale | Self::Tainted => "not ready",
            Self::NoPodCidr => "no pod range",
        }
    }

    pub(super) fn detail(&self) -> &str {
        match self {
            Self::NotReady(message) => message,
            Self::Stale => "its kubelet has not started again",
            other => other.as_str(),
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

    /// The name and state of each Node. `started` has the hosts that were started, with a time just before that.
    pub(super) async fn nodes(
        &self,
        started: &BTreeMap<String, Timestamp>,
    ) -> Result<BTreeMap<String, NodeReadiness>, RequestError> {
        let list = self.get("/api/v1/nodes").await?;
        let with_state = |node: &Value| {
            let name = node["metadata"]["name"].as_str().unwrap_or_default();
            (name.to_owned(), NodeReadiness::of(node, started.get(name).copied()))
        };
        Ok(items(&list["items"]).map(with_state).collect())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_from_before_the_host_started_does_not_count() {
        let ready = serde_json::json!({
            "type": "Ready", "status": "True", "reason": "KubeletReady", "lastHeartbeatTime": "2026-01-02T03:04:05Z",
        });
        let node = serde_json::json!({"spec": {"podCIDR": "10.244.0.0/24"}, "status": {"conditions": [ready]}});
        let started = [None, Some("2026-01-02T03:04:05.9Z"), Some("2026-01-02T03:04:06Z")];
        let states = started.map(|time| NodeReadiness::of(&node, time.map(|time| time.parse().unwrap())));
        assert_eq!(states, [NodeReadiness::Ready, NodeReadiness::Ready, NodeReadiness::Stale]);
    }
}

//! TCP endpoints outside the pod network that are closed to pods, such as those of the machines' own cluster manager.
//!
//! This module has what is closed, and to whom; `rules` turns that into a table.

pub(crate) mod rules;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;

use k8s_openapi::api::core::v1::ConfigMap;
use mesolet_config::Endpoints;
use mesolet_pod::selector::Labels;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::watch;

/// Each publisher has a key in the ConfigMap that ends so. Another version of the format gets another ending.
const KEY_SUFFIX: &str = ".endpoints.v1";
/// The socket priority by which the rules know a connection that the node opens for a pod. A mark would need bits that
/// other networks use.
const ON_BEHALF_OF_POD: i32 = 0x6d65_0001;

#[derive(Clone, Debug)]
pub struct Protection {
    /// Closed at every address but a pod's.
    pub ports: BTreeSet<u16>,
    pub endpoints: watch::Receiver<Endpoints>,
    /// Closed at every address of this machine.
    pub local_ports: BTreeSet<u16>,
    /// The name of a ConfigMap in [`crate::policy::NAMESPACE`] that has more endpoints.
    pub config_map: &'static str,
    /// Nothing is closed to the pods of a Namespace that has this label, with the value `true`.
    pub label: &'static str,
    /// Nor to those of these namespaces.
    pub namespaces: Vec<String>,
}

impl Protection {
    /// `labels` are the Namespace's, if they are known.
    pub(crate) fn exempts(&self, namespace: &str, labels: Option<&Labels>) -> bool {
        let is_labelled = labels.and_then(|labels| labels.get(self.label)).is_some_and(|value| value == "true");
        is_labelled || self.namespaces.iter().any(|name| name == namespace)
    }
}

/// Connects from the node, but only to what is open to pods.
pub async fn connect_for_pod(address: &str) -> io::Result<TcpStream> {
    let connect = async |address: SocketAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        setsockopt(&socket, sockopt::Priority, &ON_BEHALF_OF_POD)?;
        socket.connect(address).await
    };
    let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in tokio::net::lookup_host(address).await? {
        result = connect(address).await;
        if result.is_ok() {
            break;
        }
    }
    result
}

/// The endpoints of all publishers.
pub fn published(config_map: &ConfigMap) -> Endpoints {
    let mut all = Endpoints::default();
    for (key, text) in config_map.data.iter().flatten().filter(|(key, _)| key.ends_with(KEY_SUFFIX)) {
        match serde_json::from_str(text) {
            Ok(endpoints) => all.add(&endpoints),
            Err(error) => tracing::warn!("cannot read the closed endpoints in {key}: {error}"),
        }
    }
    all
}

/// `publisher` is a namespace and a name, with a slash between.
pub fn set_published(config_map: &mut ConfigMap, publisher: &str, endpoints: &Endpoints) {
    let key = format!("{}{KEY_SUFFIX}", publisher.replace('/', "_"));
    if !endpoints.is_empty() {
        config_map.data.get_or_insert_default().insert(key, serde_json::json!(endpoints).to_string());
    } else if let Some(data) = &mut config_map.data {
        data.remove(&key);
    }
}

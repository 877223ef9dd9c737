//! This node's Node object, as admission reads it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use mesolet_kubeapi::resource_version_number;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::sync::lock;

/// How long after a direct read the copy counts as current.
const CURRENT_FOR: Duration = Duration::from_secs(1);
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// The watch keeps it up to date, but may deliver a pod before the change to the Node that made room for it. So before
/// a pod is rejected, the Node is read directly.
#[derive(Default)]
pub(crate) struct NodeCache {
    node: Mutex<Option<Arc<Node>>>,
    last_read: Mutex<Option<Instant>>,
    read_wanted: Notify,
    read_ended: Notify,
}

impl NodeCache {
    pub(crate) fn get(&self) -> Option<Arc<Node>> {
        lock(&self.node).clone()
    }

    /// Whether the Node has just been read. If not, it is read now, and then [`Self::read_ended`] returns.
    pub(crate) fn ensure_current(&self) -> bool {
        let is_current = lock(&self.last_read).is_some_and(|time| time.elapsed() < CURRENT_FOR);
        if !is_current {
            self.read_wanted.notify_one();
        }
        is_current
    }

    /// For one caller only.
    pub(crate) async fn read_ended(&self) {
        self.read_ended.notified().await;
    }

    /// For a list or a deletion. After a restore of etcd, a listed Node may have a lower version.
    pub(super) fn replace(&self, node: Option<Arc<Node>>) {
        *lock(&self.node) = node;
    }

    /// A read can overtake the watch, so an older version may arrive after a newer one.
    pub(crate) fn store_if_newer(&self, node: Arc<Node>) {
        let mut known = lock(&self.node);
        if known.as_deref().and_then(resource_version_number) <= resource_version_number(&*node) {
            *known = Some(node);
        }
    }

    /// Runs until it is dropped. If a read fails, admission goes by the watch, as upstream does.
    pub(super) async fn serve_reads(&self, api: &Api<Node>, name: &str) {
        loop {
            self.read_wanted.notified().await;
            if let Ok(Ok(node)) = timeout(READ_TIMEOUT, api.get(name)).await {
                self.store_if_newer(node.into());
            }
            self.finish_read();
        }
    }

    pub(crate) fn finish_read(&self) {
        *lock(&self.last_read) = Some(Instant::now());
        self.read_ended.notify_one();
    }
}

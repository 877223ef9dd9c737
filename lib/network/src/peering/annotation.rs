//! Keeps a node's announcement on its Node.

use std::convert::Infallible;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::api::Patch;
use kube::{Api, Client};
use mesolet_kubeapi::{Watched, explain, watch_as};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;

use super::control_plane::AnnouncedMachine;
use crate::announcement::PEER_ANNOTATION;
use crate::error_log::ErrorLog;
use crate::peers::announcement;

const RETRY_PERIOD: Duration = Duration::from_secs(2);

pub(super) async fn publish(
    client: Client,
    node_name: &str,
    mut own: watch::Receiver<Option<AnnouncedMachine>>,
) -> Infallible {
    let nodes = Api::<Node>::all(client);
    let mut events = watch_as(nodes.clone(), &format!("metadata.name={node_name}"), announcement);
    // `None` while there is no Node.
    let (mut published, mut has_failed, mut errors) = (None, false, ErrorLog::default());
    loop {
        tokio::select! {
            Some(event) = events.next() => match event {
                Watched::Listed(mut found) => published = found.pop(),
                Watched::Applied(found) => published = Some(found),
                Watched::Deleted(_) => published = None,
                Watched::Failed(_) => continue,
            },
            Ok(()) = own.changed() => {}
            () = sleep(RETRY_PERIOD), if has_failed => {}
        }
        let wanted = own.borrow_and_update().clone().map(|announced| announced.announcement);
        has_failed = false;
        if wanted.is_some() && published.as_ref().is_some_and(|published| *published != wanted) {
            let patch =
                Patch::Merge(json!({"metadata": {"annotations": {PEER_ANNOTATION: json!(wanted).to_string()}}}));
            let patched = nodes.patch(node_name, &<_>::default(), &patch).await.map_err(|error| explain(&error));
            has_failed = errors.check("cannot tell other nodes how to reach this one", patched).is_none();
        }
    }
}

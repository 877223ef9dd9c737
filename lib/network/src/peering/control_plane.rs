//! The machines that are no Nodes and must reach pods, such as an API server's. Each has an entry in one ConfigMap.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, Patch};
use kube::{Api, Client};
use mesolet_kubeapi::{Watched, explain, status_code, watch_as};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::announcement::Announcement;
use crate::error_log::ErrorLog;
use crate::policy::NAMESPACE;

const NAME: &str = "control-plane";
const RETRY_PERIOD: Duration = Duration::from_secs(5);
const RENEWAL_PERIOD: Duration = Duration::from_secs(3600);
/// A machine's routes outlive its process, and so does its entry. But its address may go to a stranger in the end.
const LIFETIME: Duration = Duration::from_secs(24 * 3600);

type Data = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct AnnouncedMachine {
    pub(super) address: IpAddr,
    #[serde(flatten)]
    pub(super) announcement: Announcement,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    #[serde(flatten)]
    announced: AnnouncedMachine,
    /// In seconds since 1970.
    renewed: u64,
}

pub(super) struct ControlPlaneWatch {
    events: BoxStream<'static, Watched<Data>>,
    /// `None` until the first list or failure.
    data: Option<Data>,
}

impl ControlPlaneWatch {
    pub(super) fn new(client: Client) -> Self {
        let data = |map: &ConfigMap| map.data.clone().unwrap_or_default();
        Self {
            events: watch_as(Api::namespaced(client, NAMESPACE), &format!("metadata.name={NAME}"), data),
            data: None,
        }
    }

    pub(super) fn known(&self) -> Option<Vec<AnnouncedMachine>> {
        let checked = |(_, Entry { announced, .. })| {
            Some(AnnouncedMachine { announcement: announced.announcement.checked()?, ..announced })
        };
        self.data.is_some().then(|| self.entries().filter_map(checked).collect())
    }

    fn entries(&self) -> impl Iterator<Item = (&String, Entry)> {
        self.data.iter().flatten().filter_map(|(key, text)| Some((key, serde_json::from_str(text).ok()?)))
    }

    /// Cancel-safe.
    pub(super) async fn changed(&mut self) {
        self.data = Some(match self.events.next().await {
            Some(Watched::Listed(mut maps)) => maps.pop().unwrap_or_default(),
            Some(Watched::Applied(data)) => data,
            Some(Watched::Deleted(_)) => Data::new(),
            // Nodes need their routes even if they may not read this.
            Some(Watched::Failed(_)) => self.data.take().unwrap_or_default(),
            None => std::future::pending().await,
        });
    }
}

/// Keeps this machine's entry, and removes those that have expired.
pub(super) async fn publish(
    client: Client,
    tag: u16,
    annotations: BTreeMap<String, String>,
    mut own: watch::Receiver<Option<AnnouncedMachine>>,
) -> Infallible {
    let api = Api::<ConfigMap>::namespaced(client.clone(), NAMESPACE);
    let (mut control_plane, mut errors) = (ControlPlaneWatch::new(client), ErrorLog::default());
    loop {
        tokio::select! {
            () = control_plane.changed() => {}
            Ok(()) = own.changed() => {}
            () = sleep(RETRY_PERIOD) => {}
        }
        let Some(announced) = own.borrow_and_update().clone() else { continue };
        let key = format!("{}-{tag:04x}", announced.address).replace(':', "_");
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let is_older = |entry: &Entry, age: Duration| now.saturating_sub(entry.renewed) > age.as_secs();
        if control_plane
            .entries()
            .any(|(at, it)| *at == key && it.announced == announced && !is_older(&it, RENEWAL_PERIOD))
        {
            continue;
        }
        let expired = control_plane.entries().filter(|(_, entry)| is_older(entry, LIFETIME));
        let mut data = BTreeMap::from_iter(expired.map(|(key, _)| (key.clone(), None)));
        let text = json!(Entry { announced, renewed: now }).to_string();
        data.insert(key.clone(), Some(text.clone()));
        let written = match api.patch(NAME, &<_>::default(), &Patch::Merge(json!({"data": data}))).await {
            Err(error) if status_code(&error) == Some(404) => {
                let metadata =
                    ObjectMeta { name: Some(NAME.into()), annotations: Some(annotations.clone()), ..<_>::default() };
                api.create(&<_>::default(), &ConfigMap { metadata, data: Some([(key, text)].into()), ..<_>::default() })
                    .await
            }
            written => written,
        };
        let context = format_args!("pods on other subnets are out of reach: cannot write ConfigMap {NAMESPACE}/{NAME}");
        errors.check(context, written.map_err(|error| explain(&error)));
    }
}

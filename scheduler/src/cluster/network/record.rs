//! A pod record as the scheduler holds it, and the API calls that write one.

use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use mesolet_kubeapi::status_code;
use mesolet_network::policy::PodRecord;
use serde_json::json;

use crate::cluster::nodes::object::CONFIG_MAP;

/// A ConfigMap's `data`, as JSON. That takes a fraction of the memory of the maps.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Content(Arc<str>);

impl Content {
    pub(super) fn new(pod: &Pod, address: IpAddr) -> Self {
        Self::of(&PodRecord::of(pod).within_limit().to_config_map(address))
    }

    fn of(config_map: &ConfigMap) -> Self {
        Self(json!(config_map.data).to_string().into())
    }

    /// With a `version`, it replaces only that version.
    pub(super) fn to_config_map(&self, address: IpAddr, owner: &str, version: Option<&str>) -> ConfigMap {
        let mut config_map = ConfigMap { data: serde_json::from_str(&self.0).ok(), ..ConfigMap::default() };
        config_map.metadata.name = Some(PodRecord::name(address));
        config_map.metadata.resource_version = version.map(str::to_owned);
        config_map.annotations_mut().insert(CONFIG_MAP.to_owned(), owner.to_owned());
        config_map
    }
}

/// A record that the API server has.
#[derive(Clone, Debug)]
pub(crate) struct Published {
    pub(super) address: IpAddr,
    pub(super) version: Box<str>,
    /// The ConfigMap of the framework that wrote it.
    pub(super) owner: Option<Box<str>>,
    pub(super) content: Content,
    pub(super) is_immutable: bool,
    pub(super) has_finalizers: bool,
}

impl Published {
    /// `None` for a ConfigMap that is not named for an address.
    pub(super) fn of(config_map: &ConfigMap) -> Option<Self> {
        Some(Self {
            address: PodRecord::address(config_map.metadata.name.as_ref()?)?,
            version: config_map.resource_version()?.into(),
            owner: config_map.annotations().get(CONFIG_MAP).map(|owner| owner.as_str().into()),
            content: Content::of(config_map),
            is_immutable: config_map.immutable == Some(true),
            has_finalizers: !config_map.finalizers().is_empty(),
        })
    }
}

/// Each write but a creation names the version that it was decided on, so a deposed leader undoes no later write.
#[derive(Debug, PartialEq)]
pub(super) enum RecordWrite {
    Put { content: Content, version: Option<Box<str>> },
    Delete { version: Box<str>, has_finalizers: bool },
}

pub(crate) enum WriteOutcome {
    Stored(Published),
    Deleted,
    /// The API server will not take this write, as when an admission rule forbids it.
    Refused,
    /// It may or may not have taken effect.
    Failed,
}

impl WriteOutcome {
    pub(super) fn of_error(error: &kube::Error) -> Self {
        if matches!(status_code(error), Some(400 | 403 | 413 | 422)) { Self::Refused } else { Self::Failed }
    }

    pub(super) fn is_success(&self) -> bool {
        matches!(self, Self::Stored(_) | Self::Deleted)
    }
}

impl RecordWrite {
    pub(super) async fn send(self, api: &Api<ConfigMap>, address: IpAddr, owner: &str) -> kube::Result<WriteOutcome> {
        let name = PodRecord::name(address);
        match self {
            Self::Put { content, version } => {
                let object = content.to_config_map(address, owner, version.as_deref());
                let stored = match version {
                    Some(_) => api.replace(&name, &PostParams::default(), &object).await?,
                    None => api.create(&PostParams::default(), &object).await?,
                };
                // If a webhook has changed it, writing it again at once would never end.
                let is_as_sent = |it: &Published| it.content == content && it.owner.as_deref() == Some(owner);
                Ok(Published::of(&stored).filter(is_as_sent).map_or(WriteOutcome::Failed, WriteOutcome::Stored))
            }
            Self::Delete { version, has_finalizers } => match delete(api, &name, &version, has_finalizers).await {
                Err(error) if status_code(&error) != Some(404) => Err(error),
                _ => Ok(WriteOutcome::Deleted),
            },
        }
    }
}

async fn delete(api: &Api<ConfigMap>, name: &str, version: &str, has_finalizers: bool) -> kube::Result<()> {
    let mut resource_version = Some(version.to_owned());
    if has_finalizers {
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version, "finalizers": null}}));
        resource_version = api.patch(name, &PatchParams::default(), &patch).await?.resource_version();
    }
    let preconditions = Some(Preconditions { resource_version, uid: None });
    api.delete(name, &DeleteParams { preconditions, ..DeleteParams::default() }).await.map(drop)
}

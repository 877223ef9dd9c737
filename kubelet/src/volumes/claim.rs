//! A persistent volume claim that is bound to a `local`, `hostPath` or provided volume.
//! Nothing of it is removed with the pod.

use std::path::{Path, PathBuf};
use std::{fs, io};

use async_trait::async_trait;
use k8s_openapi::api::core::v1 as api;
use mesolet_pod::PodExt;
use tokio_util::sync::CancellationToken;

use super::host_path::HostPath;
use super::local::{self, Local};
use super::{Plugin, Volume, record};
use crate::Node;
use crate::objects::Claim;
use crate::pod_context::PodContext;

/// It is older than `spec.mountOptions`, and replaces that.
const MOUNT_OPTIONS_ANNOTATION: &str = "volume.beta.kubernetes.io/mount-options";
const GROUP_ANNOTATION: &str = "pv.beta.kubernetes.io/gid";

pub(super) struct Claimed<'a> {
    volume: &'a api::Volume,
    stopping: &'a CancellationToken,
}

impl<'a> Claimed<'a> {
    pub(super) fn of(volume: &'a api::Volume, stopping: &'a CancellationToken) -> Option<Self> {
        (volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some()).then_some(Self { volume, stopping })
    }

    async fn claim(&self, context: &PodContext<'_>) -> Result<Claim, String> {
        if let Some(source) = &self.volume.persistent_volume_claim {
            return context.objects.claim(&source.claim_name).await.map_err(|error| error.to_string());
        }
        let name = format!("{}-{}", context.pod.full_name().name, self.volume.name);
        let found = context.objects.claim(&name).await.map_err(|error| error.to_string())?;
        let mut owners = found.claim.metadata.owner_references.iter().flatten();
        let is_own = owners.any(|owner| owner.controller == Some(true) && owner.uid == context.uid.as_str());
        if is_own { Ok(found) } else { Err(format!("PVC {name} was not created for this pod")) }
    }
}

#[async_trait]
impl Plugin for Claimed<'_> {
    fn name(&self) -> &'static str {
        local::PLUGIN
    }

    /// Once for each pod, so nothing that later happens to the claim or its volume's object matters.
    async fn set_up(&self, context: &PodContext<'_>, dir: PathBuf) -> io::Result<Volume> {
        if let Some(volume) = record::load(&dir) {
            return Ok(volume);
        }
        let found = self.claim(context).await.map_err(io::Error::other)?;
        let (metadata, spec) = (&found.volume.metadata, found.volume.spec.clone().unwrap_or_default());
        let name = metadata.name.as_deref().unwrap_or_default();
        let annotation = |key: &str| metadata.annotations.as_ref().and_then(|all| all.get(key));
        let refused = |cause: &str| io::Error::other(format!("persistent volume {name} {cause}"));
        if spec.volume_mode.as_deref() == Some("Block") {
            return Err(refused("has volumeMode Block, and mesolet attaches no devices"));
        }
        let mut options = match annotation(MOUNT_OPTIONS_ANNOTATION) {
            Some(text) => vec![text.clone()],
            None => spec.mount_options.unwrap_or_default(),
        };
        options = options.iter().flat_map(|it| it.split(',')).filter(|it| !it.is_empty()).map(str::to_owned).collect();
        let claim = self.volume.persistent_volume_claim.as_ref();
        let read_only = claim.is_some_and(|claim| claim.read_only == Some(true));
        let mut volume = if let Some(host_path) = &spec.host_path {
            if !options.is_empty() {
                return Err(refused("is a hostPath, and mount options are not supported for this volume type"));
            }
            Volume { read_only, ..HostPath(host_path).check().await? }
        } else {
            let provided = || fs::read_link(Node::provided_volumes(context.node.root_dir()).join(name)).ok();
            let source = spec.local.map(|local| Path::new("/").join(local.path));
            let source = source.or_else(|| spec.csi.and_then(|_| provided())).ok_or_else(|| {
                refused(
                    "is not local, hostPath or a Mesos volume of this pod's task, and mesolet runs no storage drivers",
                )
            })?;
            options.extend(read_only.then(|| "ro".to_owned()));
            Local { name, source, options, stopping: self.stopping }.set_up(context, &dir).await?
        };
        volume.group = annotation(GROUP_ANNOTATION).and_then(|text| text.parse().ok());
        record::save(&dir, &volume);
        Ok(volume)
    }
}

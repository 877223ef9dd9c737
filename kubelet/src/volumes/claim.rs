//! A PersistentVolumeClaim, bound to a `local` or `hostPath` volume or to one that the kubelet's caller provides. The
//! volume's data outlives the pod.

use std::fs;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use k8s_openapi::api::core::v1 as api;
use mesolet_pod::PodExt;
use tokio_util::sync::CancellationToken;

use super::error::VolumeError;
use super::host_path::HostPath;
use super::local::{self, Local};
use super::{MountedVolume, Plugin, blocking, checkpoint};
use crate::Node;
use crate::objects::Claim;
use crate::pod_context::PodContext;

/// The predecessor of `spec.mountOptions`, which it overrides.
const MOUNT_OPTIONS_ANNOTATION: &str = "volume.beta.kubernetes.io/mount-options";
const GROUP_ANNOTATION: &str = "pv.beta.kubernetes.io/gid";

pub(super) struct ClaimPlugin<'a> {
    volume: &'a api::Volume,
    stopping: &'a CancellationToken,
}

impl<'a> ClaimPlugin<'a> {
    pub(super) fn new(volume: &'a api::Volume, stopping: &'a CancellationToken) -> Option<Self> {
        (volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some()).then_some(Self { volume, stopping })
    }

    async fn claim(&self, context: &PodContext<'_>) -> Result<Claim, VolumeError> {
        if let Some(source) = &self.volume.persistent_volume_claim {
            return Ok(context.objects.claim(&source.claim_name).await?);
        }
        let name = format!("{}-{}", context.pod.full_name().name, self.volume.name);
        let bound = context.objects.claim(&name).await?;
        let mut owners = bound.claim.metadata.owner_references.iter().flatten();
        let is_owned = owners.any(|owner| owner.controller == Some(true) && owner.uid == context.uid.as_str());
        if is_owned { Ok(bound) } else { Err(VolumeError::ClaimNotOwned(name)) }
    }
}

#[async_trait]
impl Plugin for ClaimPlugin<'_> {
    fn name(&self) -> &'static str {
        local::PLUGIN
    }

    /// The claim is read once for each pod, so later changes to it or to its PersistentVolume have no effect.
    async fn set_up(&self, context: &PodContext<'_>, dir: PathBuf) -> Result<MountedVolume, VolumeError> {
        let saved_dir = dir.clone();
        if let Some(volume) = blocking(move || Ok(checkpoint::load(&saved_dir))).await? {
            return Ok(volume);
        }
        let bound = self.claim(context).await?;
        let (metadata, spec) = (&bound.volume.metadata, bound.volume.spec.clone().unwrap_or_default());
        let name = metadata.name.as_deref().unwrap_or_default();
        let annotation = |key: &str| metadata.annotations.as_ref().and_then(|all| all.get(key));
        if spec.volume_mode.as_deref() == Some("Block") {
            return Err(VolumeError::BlockMode(name.to_owned()));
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
                return Err(VolumeError::HostPathWithOptions(name.to_owned()));
            }
            MountedVolume { read_only, ..HostPath(host_path).check().await? }
        } else {
            let provided = || fs::read_link(Node::provided_volumes(context.node.root_dir()).join(name)).ok();
            let source = spec.local.map(|local| Path::new("/").join(local.path));
            let source = source.or_else(|| spec.csi.and_then(|_| provided()));
            let source = source.ok_or_else(|| VolumeError::UnsupportedSource(name.to_owned()))?;
            options.extend(read_only.then(|| "ro".to_owned()));
            Local { name, source, options, stopping: self.stopping }.set_up(context, &dir).await?
        };
        volume.group = annotation(GROUP_ANNOTATION).and_then(|text| text.parse().ok());
        checkpoint::save(&dir, &volume);
        Ok(volume)
    }
}

//! A persistent volume claim that is bound to a `local`, `hostPath` or provided volume.
//! Nothing of it is removed with the pod.

use std::path::PathBuf;
use std::{fs, io};

use async_trait::async_trait;
use k8s_openapi::api::core::v1 as api;
use mesolet_pod::PodExt;

use super::host_path::HostPath;
use super::ownership::{is_shared, share};
use super::{Plugin, Volume, blocking, fs_group};
use crate::Node;
use crate::objects::Claim;
use crate::spec::PodContext;

pub(super) struct Claimed<'a>(&'a api::Volume);

impl<'a> Claimed<'a> {
    pub(super) fn of(volume: &'a api::Volume) -> Option<Self> {
        (volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some()).then_some(Self(volume))
    }

    async fn claim(&self, context: &PodContext<'_>) -> Result<Claim, String> {
        if let Some(source) = &self.0.persistent_volume_claim {
            return context.objects.claim(&source.claim_name).await;
        }
        let name = format!("{}-{}", context.pod.full_name().name, self.0.name);
        let found = context.objects.claim(&name).await?;
        let mut owners = found.claim.metadata.owner_references.iter().flatten();
        let is_own = owners.any(|owner| owner.controller == Some(true) && owner.uid == context.uid.as_str());
        if is_own { Ok(found) } else { Err(format!("PVC {name} was not created for this pod")) }
    }
}

#[async_trait]
impl Plugin for Claimed<'_> {
    fn name(&self) -> &'static str {
        "kubernetes.io~local-volume"
    }

    async fn set_up(&self, context: &PodContext<'_>, dir: PathBuf) -> io::Result<Volume> {
        let found = self.claim(context).await.map_err(io::Error::other)?;
        let (name, spec) =
            (found.volume.metadata.name.clone().unwrap_or_default(), found.volume.spec.clone().unwrap_or_default());
        let read_only = self.0.persistent_volume_claim.as_ref().is_some_and(|source| source.read_only == Some(true));
        let refused = |cause: &str| io::Error::other(format!("persistent volume {name} {cause}"));
        if spec.volume_mode.as_deref() == Some("Block") {
            return Err(refused("has volumeMode Block, and mesolet attaches no devices"));
        }
        if let Some(host_path) = &spec.host_path {
            return Ok(Volume { read_only, ..HostPath(host_path).set_up(context, dir).await? });
        }
        let provided = || fs::read_link(Node::provided_volumes(context.node.root_dir()).join(&name)).ok();
        let path = spec.local.map(|local| PathBuf::from(local.path)).or_else(|| spec.csi.and_then(|_| provided()));
        let path = path.ok_or_else(|| {
            refused("is not local, hostPath or a Mesos volume of this pod's task, and mesolet runs no storage drivers")
        })?;
        let security = context.pod.pod_spec().security_context.as_ref();
        let only_if_root_differs = security.and_then(|s| s.fs_group_change_policy.as_deref()) == Some("OnRootMismatch");
        let group = fs_group(context).filter(|_| !read_only);
        let missing = refused(&format!("names {}, which is not a directory", path.display()));
        blocking(move || {
            let root = fs::File::open(&path).ok().filter(|_| path.is_dir()).ok_or(missing)?;
            // Once for each pod, as the volume may be large and in use.
            if let Some(group) = group.filter(|_| !dir.exists()) {
                if !(only_if_root_differs && is_shared(&root.metadata()?, group)) {
                    share(&path, group, &|| false, &<_>::default())?;
                }
                fs::create_dir_all(dir)?;
            }
            Ok(Volume { path, read_only, projected: false })
        })
        .await
    }
}

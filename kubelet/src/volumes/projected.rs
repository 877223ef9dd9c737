//! Volumes whose files the kubelet writes. A ConfigMap, Secret or downward API volume is a projection with one source.

use std::path::PathBuf;

use k8s_openapi::api::core::v1 as api;
use mesolet_pod::PodExt;

use super::VolumeError::{self, MissingConfigMapKey, MissingSecretKey};
use super::atomic::{self, File, Files, MountsInUse};
use super::empty_dir::{self, Medium};
use super::{MountedVolume, SetUpResult, blocking, fs_group, sub_path};
use crate::downward;
use crate::objects::ObjectKind;
use crate::pod_context::PodContext;

pub(super) struct Projected {
    pub(super) plugin: &'static str,
    medium: Medium,
    default_mode: Option<i32>,
    /// If two sources name the same path, the later one is used.
    sources: Vec<api::VolumeProjection>,
}

impl Projected {
    pub(super) fn new(volume: &api::Volume) -> Option<Self> {
        let (memory, mut source) = (Medium::Memory { limit: None }, api::VolumeProjection::default());
        let (plugin, medium, default_mode, sources) = if let Some(map) = volume.config_map.clone() {
            let api::ConfigMapVolumeSource { name, items, optional, default_mode } = map;
            source.config_map = Some(api::ConfigMapProjection { name, items, optional });
            ("kubernetes.io~configmap", Medium::Disk, default_mode, vec![source])
        } else if let Some(secret) = volume.secret.clone() {
            let name = secret.secret_name.unwrap_or_default();
            source.secret = Some(api::SecretProjection { name, items: secret.items, optional: secret.optional });
            ("kubernetes.io~secret", memory, secret.default_mode, vec![source])
        } else if let Some(downward) = volume.downward_api.clone() {
            source.downward_api = Some(api::DownwardAPIProjection { items: downward.items });
            ("kubernetes.io~downward-api", memory, downward.default_mode, vec![source])
        } else {
            let projected = volume.projected.clone()?;
            ("kubernetes.io~projected", memory, projected.default_mode, projected.sources.unwrap_or_default())
        };
        Some(Self { plugin, medium, default_mode, sources })
    }

    pub(super) async fn set_up(&self, context: &PodContext<'_>, dir: PathBuf) -> SetUpResult {
        let (files, group) = (self.files(context).await?, fs_group(context));
        empty_dir::create(context, &dir, self.medium)?;
        let name = dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let (pod_dir, mount_points) = (context.node.pod_dir(context.uid), atomic::mount_points(context.pod, &name));
        let volume = blocking(move || {
            let in_use = MountsInUse { mount_points, sub_paths: sub_path::bound_directories(&pod_dir, &name) };
            atomic::write(&dir, files, group, &in_use).map(|()| volume_at(dir))
        });
        Ok(volume.await?)
    }

    async fn files(&self, context: &PodContext<'_>) -> Result<Files, VolumeError> {
        let mut files = Files::new();
        let mut add_owned = |path: &str, bytes: Vec<u8>, mode: Option<i32>, owner| {
            let mode = mode.or(self.default_mode).map_or(0o644, |mode| mode.cast_unsigned() & 0o777);
            atomic::validate_path(path).map(|path| _ = files.insert(path, File { bytes, mode, owner }))
        };
        for source in &self.sources {
            let mut add = |path: &str, bytes, mode| add_owned(path, bytes, mode, None);
            let map = source.config_map.as_ref().map(|it| (ObjectKind::ConfigMap, &it.name, &it.items, it.optional));
            let secret = source.secret.as_ref().map(|it| (ObjectKind::Secret, &it.name, &it.items, it.optional));
            if let Some((kind, name, items, optional)) = map.or(secret) {
                let values = kind.read(context.objects, name, optional).await?;
                let items = items.as_deref().unwrap_or_default();
                let missing_key = if kind == ObjectKind::Secret { MissingSecretKey } else { MissingConfigMapKey };
                for item in items {
                    match values.get(&item.key) {
                        Some(value) => add(&item.path, value.clone(), item.mode)?,
                        None if optional == Some(true) => {}
                        None => return Err(missing_key(item.key.clone())),
                    }
                }
                if items.is_empty() {
                    values.into_iter().try_for_each(|(key, value)| add(&key, value, None))?;
                }
            } else if let Some(downward) = &source.downward_api {
                for item in downward.items.iter().flatten() {
                    let value = downward::value(context, None, &item.field_ref, &item.resource_field_ref)?;
                    add(&item.path, value.into_bytes(), item.mode)?;
                }
            } else if let Some(projection) = &source.service_account_token {
                // If the user or group that reads the token is known, no one else may read it.
                let owner = common_user(context.pod);
                let mode = (owner.is_some() || fs_group(context).is_some()).then_some(0o600);
                add_owned(&projection.path, context.objects.token(projection).await?.into_bytes(), mode, owner)?;
            } else if *source != api::VolumeProjection::default() {
                return Err(VolumeError::UnsupportedProjection);
            }
        }
        Ok(files)
    }
}

/// The `runAsUser` of the pod's containers, if they all have the same one.
fn common_user(pod: &api::Pod) -> Option<u32> {
    let own_user = |container: &api::Container| container.security_context.as_ref()?.run_as_user;
    let pod_user = pod.pod_spec().security_context.as_ref().and_then(|security| security.run_as_user);
    let mut users = pod.all_containers().map(|it| own_user(it).or(pod_user));
    let first = users.next()??;
    u32::try_from(first).ok().filter(|_| users.all(|user| user == Some(first)))
}

pub(super) fn recover(context: &PodContext<'_>, dir: PathBuf) -> Option<MountedVolume> {
    atomic::link_names(&dir, fs_group(context)).ok().map(|()| volume_at(dir))
}

fn volume_at(dir: PathBuf) -> MountedVolume {
    MountedVolume { read_only: true, selinux_relabel: true, projected: true, ..MountedVolume::new(dir) }
}

//! Volumes whose files the kubelet writes. A ConfigMap, Secret or downward API volume is a projection with one source.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use k8s_openapi::api::core::v1 as api;
use mesolet_pod::PodExt;

use super::atomic::{self, File, Files, InUse};
use super::empty_dir::{self, Medium};
use super::error::VolumeError;
use super::{MountedVolume, Plugin, blocking, fs_group, nested, sub_path};
use crate::downward;
use crate::objects::Kind;
use crate::pod_context::PodContext;

pub(super) struct Projected<'a> {
    name: &'static str,
    medium: Medium,
    default_mode: Option<i32>,
    /// If two sources name the same path, the later one is used.
    sources: Vec<Projection<'a>>,
}

enum Projection<'a> {
    Object { kind: Kind, name: &'a str, items: &'a Option<Vec<api::KeyToPath>>, optional: Option<bool> },
    Downward(&'a Option<Vec<api::DownwardAPIVolumeFile>>),
    Token(&'a api::ServiceAccountTokenProjection),
    Unsupported,
}

impl<'a> Projected<'a> {
    pub(super) fn new(volume: &'a api::Volume) -> Option<Self> {
        let memory = Medium::Memory { limit: None };
        let (name, medium, default_mode, sources) = if let Some(map) = &volume.config_map {
            let source = Projection::Object {
                kind: Kind::ConfigMap,
                name: &map.name,
                items: &map.items,
                optional: map.optional,
            };
            ("kubernetes.io~configmap", Medium::Disk, map.default_mode, vec![source])
        } else if let Some(secret) = &volume.secret {
            let name = secret.secret_name.as_deref().unwrap_or_default();
            let source =
                Projection::Object { kind: Kind::Secret, name, items: &secret.items, optional: secret.optional };
            ("kubernetes.io~secret", memory, secret.default_mode, vec![source])
        } else if let Some(downward) = &volume.downward_api {
            ("kubernetes.io~downward-api", memory, downward.default_mode, vec![Projection::Downward(&downward.items)])
        } else {
            let projected = volume.projected.as_ref()?;
            let sources = projected.sources.iter().flatten().filter_map(Projection::new).collect();
            ("kubernetes.io~projected", memory, projected.default_mode, sources)
        };
        Some(Self { name, medium, default_mode, sources })
    }

    async fn files(&self, context: &PodContext<'_>) -> Result<Files, VolumeError> {
        let mut files = Files::new();
        let mut add_owned = |path: &str, bytes: Vec<u8>, mode: Option<i32>, owner| {
            let mode = mode.or(self.default_mode).map_or(0o644, |mode| mode.cast_unsigned() & 0o777);
            atomic::validate_path(path).map(|path| _ = files.insert(path, File { bytes, mode, owner }))
        };
        for source in &self.sources {
            let mut add = |path: &str, bytes, mode| add_owned(path, bytes, mode, None);
            match *source {
                Projection::Object { kind, name, items, optional } => {
                    let values = kind.read(context.objects, name, optional).await?;
                    let items = items.as_deref().unwrap_or_default();
                    for item in items {
                        match values.get(&item.key) {
                            Some(value) => add(&item.path, value.clone(), item.mode)?,
                            None if optional == Some(true) => {}
                            None if kind == Kind::Secret => {
                                return Err(VolumeError::MissingSecretKey(item.key.clone()));
                            }
                            None => return Err(VolumeError::MissingConfigMapKey(item.key.clone())),
                        }
                    }
                    if items.is_empty() {
                        values.into_iter().try_for_each(|(key, value)| add(&key, value, None))?;
                    }
                }
                Projection::Downward(items) => {
                    for item in items.iter().flatten() {
                        let value = downward::value(context, None, &item.field_ref, &item.resource_field_ref)?;
                        add(&item.path, value.into_bytes(), item.mode)?;
                    }
                }
                Projection::Token(projection) => {
                    // If the user or group that reads the token is known, no one else may read it.
                    let owner = common_user(context.pod);
                    let mode = (owner.is_some() || fs_group(context).is_some()).then_some(0o600);
                    add_owned(&projection.path, context.objects.token(projection).await?.into_bytes(), mode, owner)?;
                }
                Projection::Unsupported => return Err(VolumeError::UnsupportedProjection),
            }
        }
        Ok(files)
    }
}

impl<'a> Projection<'a> {
    fn new(source: &'a api::VolumeProjection) -> Option<Self> {
        if let Some(map) = &source.config_map {
            Some(Self::Object { kind: Kind::ConfigMap, name: &map.name, items: &map.items, optional: map.optional })
        } else if let Some(secret) = &source.secret {
            let api::SecretProjection { name, items, optional } = secret;
            Some(Self::Object { kind: Kind::Secret, name, items, optional: *optional })
        } else if let Some(downward) = &source.downward_api {
            Some(Self::Downward(&downward.items))
        } else if let Some(token) = &source.service_account_token {
            Some(Self::Token(token))
        } else {
            (*source != api::VolumeProjection::default()).then_some(Self::Unsupported)
        }
    }
}

/// The `runAsUser` of the pod's containers, if they all have the same one.
fn common_user(pod: &api::Pod) -> Option<u32> {
    let pod_user = pod.pod_spec().security_context.as_ref().and_then(|security| security.run_as_user);
    let mut users = pod
        .all_containers()
        .map(|c| c.security_context.as_ref().and_then(|security| security.run_as_user).or(pod_user));
    let first = users.next()??;
    u32::try_from(first).ok().filter(|_| users.all(|user| user == Some(first)))
}

#[async_trait]
impl Plugin for Projected<'_> {
    fn name(&self) -> &'static str {
        self.name
    }

    async fn set_up(&self, context: &PodContext<'_>, dir: PathBuf) -> Result<MountedVolume, VolumeError> {
        let (files, group) = (self.files(context).await?, fs_group(context));
        empty_dir::create(context, &dir, self.medium)?;
        let name = dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let (pod_dir, mount_points) = (context.node.pod_dir(context.uid), nested::mount_points(context.pod, &name));
        let volume = blocking(move || {
            let in_use = InUse { mount_points, sub_paths: sub_path::bound_directories(&pod_dir, &name) };
            atomic::write(&dir, files, group, &in_use).map(|()| volume_at(dir))
        });
        Ok(volume.await?)
    }

    fn recover(&self, context: &PodContext<'_>, dir: &Path) -> Option<MountedVolume> {
        atomic::link_names(dir, fs_group(context)).ok().map(|()| volume_at(dir.to_owned()))
    }
}

fn volume_at(dir: PathBuf) -> MountedVolume {
    MountedVolume { read_only: true, projected: true, ..MountedVolume::new(dir) }
}

//! Volumes whose files the kubelet writes. A ConfigMap, Secret or downward API volume is a projection of one source.

use std::io;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use k8s_openapi::api::core::v1 as api;
use mesolet_pod::PodExt;

use super::atomic::{self, File, Files, InUse};
use super::empty_dir::{self, Medium};
use super::{Plugin, Volume, blocking, fs_group, nested, sub_path};
use crate::downward;
use crate::objects::Kind;
use crate::pod_context::PodContext;

pub(super) struct Projected<'a> {
    name: &'static str,
    medium: Medium,
    default_mode: Option<i32>,
    /// A later source wins a path that two of them name.
    sources: Vec<Source<'a>>,
}

enum Source<'a> {
    Object { kind: Kind, name: &'a str, items: &'a Option<Vec<api::KeyToPath>>, optional: Option<bool> },
    Downward(&'a Option<Vec<api::DownwardAPIVolumeFile>>),
    Token(&'a api::ServiceAccountTokenProjection),
    Unsupported,
}

impl<'a> Projected<'a> {
    pub(super) fn of(volume: &'a api::Volume) -> Option<Self> {
        let memory = Medium::Memory { limit: None };
        let (name, medium, default_mode, sources) = if let Some(map) = &volume.config_map {
            let source =
                Source::Object { kind: Kind::ConfigMap, name: &map.name, items: &map.items, optional: map.optional };
            ("kubernetes.io~configmap", Medium::Disk, map.default_mode, vec![source])
        } else if let Some(secret) = &volume.secret {
            let name = secret.secret_name.as_deref().unwrap_or_default();
            let source = Source::Object { kind: Kind::Secret, name, items: &secret.items, optional: secret.optional };
            ("kubernetes.io~secret", memory, secret.default_mode, vec![source])
        } else if let Some(downward) = &volume.downward_api {
            ("kubernetes.io~downward-api", memory, downward.default_mode, vec![Source::Downward(&downward.items)])
        } else {
            let projected = volume.projected.as_ref()?;
            let sources = projected.sources.iter().flatten().filter_map(Source::of).collect();
            ("kubernetes.io~projected", memory, projected.default_mode, sources)
        };
        Some(Self { name, medium, default_mode, sources })
    }

    async fn files(&self, context: &PodContext<'_>) -> Result<Files, String> {
        let mut files = Files::new();
        let mut add_owned = |path: &str, bytes: Vec<u8>, mode: Option<i32>, owner| {
            let mode = mode.or(self.default_mode).map_or(0o644, |mode| mode.cast_unsigned() & 0o777);
            atomic::relative(path).map(|path| _ = files.insert(path, File { bytes, mode, owner }))
        };
        for source in &self.sources {
            let mut add = |path: &str, bytes, mode| add_owned(path, bytes, mode, None);
            match *source {
                Source::Object { kind, name, items, optional } => {
                    let values = kind.read(context.objects, name, optional).await.map_err(|error| error.to_string())?;
                    let items = items.as_deref().unwrap_or_default();
                    for item in items {
                        match values.get(&item.key) {
                            Some(value) => add(&item.path, value.clone(), item.mode)?,
                            None if optional == Some(true) => {}
                            None if kind == Kind::Secret => {
                                return Err(format!("references non-existent secret key: {}", item.key));
                            }
                            None => return Err(format!("configmap references non-existent config key: {}", item.key)),
                        }
                    }
                    if items.is_empty() {
                        values.into_iter().try_for_each(|(key, value)| add(&key, value, None))?;
                    }
                }
                Source::Downward(items) => {
                    for item in items.iter().flatten() {
                        let value = downward::value(context, None, &item.field_ref, &item.resource_field_ref)
                            .map_err(|error| error.to_string())?;
                        add(&item.path, value.into_bytes(), item.mode)?;
                    }
                }
                Source::Token(wanted) => {
                    // Where it is known who must read it, no one else may.
                    let owner = only_user(context.pod);
                    let mode = (owner.is_some() || fs_group(context).is_some()).then_some(0o600);
                    add_owned(
                        &wanted.path,
                        context.objects.token(wanted).await.map_err(|error| error.to_string())?.into_bytes(),
                        mode,
                        owner,
                    )?;
                }
                Source::Unsupported => return Err("it projects a source that mesolet does not supply".to_owned()),
            }
        }
        Ok(files)
    }
}

impl<'a> Source<'a> {
    fn of(source: &'a api::VolumeProjection) -> Option<Self> {
        if let Some(map) = &source.config_map {
            Some(Self::Object { kind: Kind::ConfigMap, name: &map.name, items: &map.items, optional: map.optional })
        } else if let Some(secret) = &source.secret {
            Some(Self::Object {
                kind: Kind::Secret,
                name: &secret.name,
                items: &secret.items,
                optional: secret.optional,
            })
        } else if let Some(downward) = &source.downward_api {
            Some(Self::Downward(&downward.items))
        } else if let Some(token) = &source.service_account_token {
            Some(Self::Token(token))
        } else {
            (*source != api::VolumeProjection::default()).then_some(Self::Unsupported)
        }
    }
}

/// The user that every container is set to run as.
fn only_user(pod: &api::Pod) -> Option<u32> {
    let of_pod = pod.pod_spec().security_context.as_ref().and_then(|security| security.run_as_user);
    let mut users =
        pod.all_containers().map(|c| c.security_context.as_ref().and_then(|own| own.run_as_user).or(of_pod));
    let first = users.next()??;
    u32::try_from(first).ok().filter(|_| users.all(|user| user == Some(first)))
}

#[async_trait]
impl Plugin for Projected<'_> {
    fn name(&self) -> &'static str {
        self.name
    }

    async fn set_up(&self, context: &PodContext<'_>, dir: PathBuf) -> io::Result<Volume> {
        let (files, group) = (self.files(context).await.map_err(io::Error::other)?, fs_group(context));
        empty_dir::make(context, &dir, self.medium)?;
        let name = dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let (pod_dir, mount_points) = (context.node.pod_dir(context.uid), nested::mount_points(context.pod, &name));
        blocking(move || {
            let in_use = InUse { mount_points, sub_paths: sub_path::bound_directories(&pod_dir, &name) };
            atomic::write(&dir, files, group, &in_use).map(|()| volume_at(dir))
        })
        .await
    }

    fn recover(&self, context: &PodContext<'_>, dir: &Path) -> Option<Volume> {
        atomic::link_names(dir, fs_group(context)).ok().map(|()| volume_at(dir.to_owned()))
    }
}

fn volume_at(dir: PathBuf) -> Volume {
    Volume { read_only: true, projected: true, ..Volume::at(dir) }
}

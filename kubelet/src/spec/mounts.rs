//! What is mounted in a container.

use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::{Container, VolumeMount};
use mesolet_runtime::{Mount, Propagation};

use super::env::Environment;
use super::{expand, hosts};
use crate::pod_context::PodContext;
use crate::volumes::{Mounted, SubPath, blocking, clean_path};

const HOSTS: &str = "/etc/hosts";

pub(super) async fn of(
    context: &PodContext<'_>,
    container: &Container,
    attempt: u32,
    env: &Environment,
    volumes: &Mounted,
) -> Result<Vec<Mount>, String> {
    let pod_dir = context.node.pod_dir(context.uid);
    let (mut mounts, mut outers) = (Vec::new(), Vec::new());
    for (index, mount) in container.volume_mounts.iter().flatten().enumerate() {
        let volume = volumes.get(&mount.name).ok_or_else(|| {
            format!("cannot find volume {:?} to mount into container {:?}", mount.name, container.name)
        })?;
        let container_path = clean_path(&mount.mount_path);
        let read_only = volume.read_only || mount.read_only == Some(true);
        let made_read_only_here = read_only && volume.has_restrictions();
        let host_path = match sub_path(mount, env)?.or_else(|| made_read_only_here.then(PathBuf::new)) {
            None => {
                outers.push((container_path.clone(), volume));
                volume.path.clone()
            }
            Some(path) => {
                let sub_path = SubPath {
                    volume: &mount.name,
                    container: &container.name,
                    index,
                    path,
                    read_only: made_read_only_here,
                };
                sub_path.bind(&pod_dir, volume).await.map_err(|error| {
                    format!(
                        "failed to prepare subPath for volumeMount {:?} of container {:?}: {error}",
                        mount.name, container.name
                    )
                })?
            }
        };
        let propagation = match mount.mount_propagation.as_deref() {
            Some("HostToContainer") => Propagation::HostToContainer,
            Some("Bidirectional") => Propagation::Bidirectional,
            _ => Propagation::Private,
        };
        mounts.push(Mount { host_path, container_path, read_only: read_only && !made_read_only_here, propagation });
    }
    for (outer, volume) in outers {
        for inner in &mounts {
            if let Ok(below) = Path::new(&inner.container_path).strip_prefix(&outer) {
                volume.make_mount_point(below, &inner.host_path);
            }
        }
    }

    let is_free = |mounts: &[Mount], path: &str| mounts.iter().all(|mount| mount.container_path != path);
    if is_free(&mounts, HOSTS) && !context.pod_ips.is_empty() {
        let text = hosts::file(context).map_err(|error| format!("reading the node's {HOSTS}: {error}"))?;
        mounts.push(own_file(pod_dir.join("etc-hosts"), text, 0o644, HOSTS.to_owned()).await?);
    }
    if let Some(path) =
        container.termination_message_path.as_deref().map(clean_path).filter(|path| is_free(&mounts, path))
    {
        // The container may run as any user.
        let log = context.node.termination_log(context.uid, &container.name, attempt);
        mounts.push(own_file(log, String::new(), 0o666, path).await?);
    }
    Ok(mounts)
}

fn sub_path(mount: &VolumeMount, env: &Environment) -> Result<Option<PathBuf>, String> {
    let Some(expression) = &mount.sub_path_expr else { return Ok(mount.sub_path.as_ref().map(PathBuf::from)) };
    let mut missing = Vec::new();
    let path = expand(expression, |name| {
        let value = env.get(name).filter(|value| !value.is_empty());
        missing.extend(value.is_none().then(|| name.to_owned()));
        value
    })?;
    if missing.is_empty() { Ok(Some(path.into())) } else { Err(format!("missing value for {}", missing.join(", "))) }
}

/// Written in place, and only if it differs: running containers have this very file mounted. They may have made it
/// huge, and truncating it slow.
async fn own_file(host_path: PathBuf, text: String, mode: u32, container_path: String) -> Result<Mount, String> {
    let path = host_path.clone();
    let write = move || {
        if !holds(&path, &text).unwrap_or(false) {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(&path, text)?;
        }
        fs::set_permissions(&path, Permissions::from_mode(mode))
    };
    blocking(write).await.map_err(|error| format!("{}: {error}", host_path.display()))?;
    Ok(Mount { host_path, container_path, ..Default::default() })
}

/// It reads no more than it must, since the file may grow at any moment.
fn holds(path: &Path, text: &str) -> io::Result<bool> {
    let mut found = Vec::new();
    fs::File::open(path)?.take(text.len() as u64 + 1).read_to_end(&mut found)?;
    Ok(found == text.as_bytes())
}

//! A container's mounts: its volumes, `/etc/hosts` and its termination log.

use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::{Container, VolumeMount};
use mesolet_runtime::{Mount, Propagation};

use super::env::{Environment, expand};
use super::{SpecError, dns, runtime_class};
use crate::pod_context::PodContext;
use crate::volumes::{MountedVolumes, blocking, clean_path, sub_path};

const HOSTS: &str = "/etc/hosts";

pub(super) async fn build(
    context: &PodContext<'_>,
    container: &Container,
    attempt: u32,
    env: &Environment,
    volumes: &MountedVolumes,
) -> Result<Vec<Mount>, SpecError> {
    let pod_dir = context.node.pod_dir(context.uid);
    let (mut mounts, mut whole_volumes) = (Vec::<Mount>::new(), Vec::new());
    for (index, mount) in container.volume_mounts.iter().flatten().enumerate() {
        let Some(volume) = volumes.get(&mount.name) else {
            return Err(SpecError::UnknownVolume { volume: mount.name.clone(), container: container.name.clone() });
        };
        let container_path = clean_path(&mount.mount_path);
        // `/data` and `/data/` may both be mounted. Only the later one is visible, and Docker refuses a repeated path.
        mounts.retain(|earlier| earlier.container_path != container_path);
        whole_volumes.retain(|(earlier, _)| *earlier != container_path);
        let recursive = runtime_class::is_recursive_read_only(context, mount).await?;
        let read_only = volume.read_only || mount.read_only == Some(true);
        // The runtime would drop the volume's other mount options, so the kubelet makes a read-only bind mount itself.
        let bind_read_only = read_only && volume.has_restrictive_mount_options().await;
        let host_path = match expand_sub_path(mount, env)?.or_else(|| bind_read_only.then(PathBuf::new)) {
            None => {
                whole_volumes.push((container_path.clone(), volume));
                volume.path.clone()
            }
            Some(path) => {
                let (name, container) = (&mount.name, &container.name);
                let failed = |cause| SpecError::SubPath { volume: name.clone(), container: container.clone(), cause };
                let target = sub_path::target(&pod_dir, name, container, index);
                sub_path::bind(volume.path.clone(), path, target, bind_read_only).await.map_err(failed)?
            }
        };
        let propagation = match mount.mount_propagation.as_deref() {
            Some("HostToContainer") => Propagation::HostToContainer,
            Some("Bidirectional") => Propagation::Bidirectional,
            _ => Propagation::Private,
        };
        let read_only = read_only && !bind_read_only;
        mounts.push(Mount {
            host_path,
            container_path,
            read_only,
            // The kubelet's own bind mount has no mounts below it.
            recursive_read_only: recursive && read_only,
            propagation,
            selinux_relabel: volume.selinux_relabel && !bind_read_only,
        });
    }
    for (outer, volume) in whole_volumes {
        for inner in &mounts {
            if let Ok(relative) = Path::new(&inner.container_path).strip_prefix(&outer) {
                volume.create_nested_mount_point(relative, &inner.host_path);
            }
        }
    }

    let is_free = |mounts: &[Mount], path: &str| mounts.iter().all(|mount| mount.container_path != path);
    if is_free(&mounts, HOSTS) && !context.pod_ips.is_empty() {
        let text = dns::hosts_file(context).map_err(SpecError::NodeHostsFile)?;
        mounts.push(managed_file(pod_dir.join("etc-hosts"), text, 0o644, HOSTS.to_owned()).await?);
    }
    let message_path = container.termination_message_path.as_deref().map(clean_path);
    if let Some(path) = message_path.filter(|path| is_free(&mounts, path)) {
        // The container may run as any user.
        let log = context.node.termination_log(context.uid, &container.name, attempt);
        mounts.push(managed_file(log, String::new(), 0o666, path).await?);
    }
    Ok(mounts)
}

fn expand_sub_path(mount: &VolumeMount, env: &Environment) -> Result<Option<PathBuf>, SpecError> {
    let Some(expression) = &mount.sub_path_expr else { return Ok(mount.sub_path.as_ref().map(PathBuf::from)) };
    let mut missing = Vec::new();
    let path = expand(expression, |name| {
        let value = env.get(name).filter(|value| !value.is_empty());
        missing.extend(value.is_none().then(|| name.to_owned()));
        value
    })?;
    if !missing.is_empty() {
        Err(SpecError::UnsetSubPathVariables(missing))
    } else if path.starts_with('/') {
        Err(SpecError::AbsoluteSubPath(expression.clone()))
    } else if path.split('/').any(|step| step == "..") {
        Err(SpecError::AscendingSubPath(expression.clone()))
    } else {
        Ok(Some(path.into()))
    }
}

/// Writes a file for the container to mount. It is written in place, because running containers have the same file
/// mounted, and only if it differs, because they may have made it huge and slow to truncate.
async fn managed_file(host_path: PathBuf, text: String, mode: u32, container_path: String) -> Result<Mount, SpecError> {
    let path = host_path.clone();
    let write = move || {
        if !has_contents(&path, &text).unwrap_or(false) {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(&path, text)?;
        }
        fs::set_permissions(&path, Permissions::from_mode(mode))
    };
    blocking(write).await.map_err(|cause| SpecError::File { path: host_path.clone(), cause })?;
    Ok(Mount { host_path, container_path, selinux_relabel: true, ..Default::default() })
}

/// Reads only as much as the comparison needs, because a container can grow the file at any moment.
fn has_contents(path: &Path, text: &str) -> io::Result<bool> {
    let mut found = Vec::new();
    fs::File::open(path)?.take(text.len() as u64 + 1).read_to_end(&mut found)?;
    Ok(found == text.as_bytes())
}

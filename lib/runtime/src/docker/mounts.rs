//! A container's mounts as Docker takes them, and the pod's `resolv.conf`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bollard::models::{Mount as BindMount, MountBindOptions, MountBindOptionsPropagationEnum, MountType};

use super::Docker;
use crate::{ContainerSpec, Dns, Error, Mount, Propagation, Result, SandboxSpec};

const RESOLV_CONF: &str = "/etc/resolv.conf";

impl Docker {
    /// The `Mounts` and the `Binds` of the container's host configuration. Docker relabels only the latter.
    pub(super) fn mounts(&self, sandbox: &SandboxSpec, spec: &ContainerSpec) -> Result<(Vec<BindMount>, Vec<String>)> {
        let resolv_conf = Mount {
            host_path: resolv_conf_path(sandbox),
            container_path: RESOLV_CONF.into(),
            read_only: spec.security.read_only_root,
            selinux_relabel: true,
            ..Mount::default()
        };
        let is_overridden = spec.mounts.iter().any(|mount| Path::new(&mount.container_path) == Path::new(RESOLV_CONF));
        if !is_overridden && !resolv_conf.host_path.exists() {
            write_resolv_conf(sandbox)?;
        }
        let (mut mounts, mut binds) = (Vec::new(), Vec::new());
        for mount in spec.mounts.iter().chain((!is_overridden).then_some(&resolv_conf)) {
            let source = &mount.host_path;
            if !source.exists() {
                fs::create_dir_all(source).map_err(|error| Error::file("create", source, error))?;
            }
            if self.has_selinux && mount.selinux_relabel {
                binds.push(relabelled_bind(mount)?);
            } else {
                mounts.push(bind_mount(mount));
            }
        }
        Ok((mounts, binds))
    }
}

/// Docker's default is private, except for a path that holds its own root, where it allows only a slave.
fn propagation(mount: &Mount) -> Option<MountBindOptionsPropagationEnum> {
    match mount.propagation {
        Propagation::Private => None,
        Propagation::HostToContainer => Some(MountBindOptionsPropagationEnum::RSLAVE),
        Propagation::Bidirectional => Some(MountBindOptionsPropagationEnum::RSHARED),
    }
}

fn bind_mount(mount: &Mount) -> BindMount {
    BindMount {
        typ: Some(MountType::BIND),
        source: Some(mount.host_path.to_string_lossy().into_owned()),
        target: Some(mount.container_path.clone()),
        read_only: Some(mount.read_only),
        bind_options: Some(MountBindOptions {
            propagation: propagation(mount),
            read_only_non_recursive: (mount.read_only && !mount.recursive_read_only).then_some(true),
            read_only_force_recursive: mount.recursive_read_only.then_some(true),
            ..Default::default()
        }),
        ..Default::default()
    }
}

/// A read-only one is recursively so wherever Docker can do that.
fn relabelled_bind(mount: &Mount) -> Result<String> {
    let (source, target) = (mount.host_path.to_string_lossy(), &mount.container_path);
    if source.contains(':') || target.contains(':') {
        let cause = "under SELinux, Docker takes no path with a colon in it";
        return Err(Error::Failed(format!("cannot mount {source} at {target}: {cause}")));
    }
    let access = if mount.read_only { "ro" } else { "rw" };
    let propagation = propagation(mount).map(|mode| format!(",{mode}")).unwrap_or_default();
    Ok(format!("{source}:{target}:{access},Z{propagation}"))
}

fn resolv_conf_path(sandbox: &SandboxSpec) -> PathBuf {
    sandbox.state_dir.join("resolv.conf")
}

/// Docker's own file would inherit the host's search list and options, so the pod gets one of mesolet's.
pub(super) fn write_resolv_conf(sandbox: &SandboxSpec) -> Result<()> {
    let Dns { servers, searches, options } = &sandbox.dns;
    let line = |key, words: &[String]| (!words.is_empty()).then(|| format!("{key} {}\n", words.join(" ")));
    let mut text = line("search", searches).unwrap_or_default();
    text.extend(servers.iter().map(|server| format!("nameserver {server}\n")));
    text.extend(line("options", options));
    if text.is_empty() {
        text = fs::read_to_string(RESOLV_CONF).unwrap_or_default();
    }
    let path = resolv_conf_path(sandbox);
    let write = || {
        fs::create_dir_all(&sandbox.state_dir)?;
        fs::write(&path, text)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o644))
    };
    write().map_err(|error| Error::file("write", &path, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mount(target: &str) -> Mount {
        Mount { host_path: "/v".into(), container_path: target.into(), read_only: true, ..Mount::default() }
    }

    #[test]
    fn a_relabelled_mount_keeps_its_options_and_its_path_cannot_add_any() {
        let slave = Mount { propagation: Propagation::HostToContainer, ..mount("/data") };
        assert_eq!(relabelled_bind(&slave).unwrap(), "/v:/data:ro,Z,rslave");
        assert!(relabelled_bind(&mount("/data:rw")).is_err());
    }

    #[test]
    fn a_read_only_mount_is_recursive_only_on_request() {
        let flags = |recursive_read_only| {
            let options = bind_mount(&Mount { recursive_read_only, ..mount("/data") }).bind_options.unwrap();
            (options.read_only_non_recursive, options.read_only_force_recursive)
        };
        assert_eq!([flags(false), flags(true)], [(Some(true), None), (None, Some(true))]);
    }
}

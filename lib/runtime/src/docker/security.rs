//! A container's security context as Docker's host configuration.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use bollard::models::{DeviceMapping, HostConfig, HostConfigCgroupnsModeEnum};

use super::Docker;
use crate::{Error, Profile, Result, Security};

/// Before this version Docker takes "all capabilities" to mean all that the kernel has, even those that it lacks.
const FIRST_VERSION_THAT_CHECKS_CAPABILITIES: u32 = 23;
/// Those versions never request these capabilities, and refuse their names.
const UNKNOWN_TO_OLD_VERSIONS: [&str; 3] = ["PERFMON", "BPF", "CHECKPOINT_RESTORE"];

impl Docker {
    pub(super) fn apply_security(&self, security: &Security, config: HostConfig) -> Result<HostConfig> {
        let mut config = HostConfig {
            group_add: Some(security.supplemental_groups.iter().map(i64::to_string).collect()),
            readonly_rootfs: Some(security.read_only_root),
            security_opt: Some(security_options(security)?),
            ..config
        };
        let missing = capabilities_to_drop(&self.info.version, &self.restrictions.missing_capabilities);
        if !security.privileged {
            config.cap_add = Some(added_capabilities(security));
            config.cap_drop = Some([security.drop_capabilities.clone(), missing].concat());
            config.masked_paths = Some(security.masked_paths.clone());
            config.readonly_paths = Some(security.read_only_paths.clone());
            return Ok(config);
        }
        config.cgroupns_mode = Some(HostConfigCgroupnsModeEnum::HOST);
        if missing.is_empty() {
            return Ok(HostConfig { privileged: Some(true), ..config });
        }
        // Docker's privileged mode cannot start here, so its parts are requested one by one.
        tracing::warn!("Docker lacks {}, so /sys stays read-only in a privileged container", missing.join(", "));
        Ok(HostConfig {
            cap_add: Some(vec!["ALL".into()]),
            cap_drop: Some(missing),
            masked_paths: Some(Vec::new()),
            readonly_paths: Some(Vec::new()),
            devices: Some(devices(Path::new("/dev"))),
            device_cgroup_rules: Some(vec!["c *:* rwm".into(), "b *:* rwm".into()]),
            ..config
        })
    }
}

/// The capabilities that this Docker lacks and would request anyway.
fn capabilities_to_drop(version: &str, missing: &[&str]) -> Vec<String> {
    let major = version.split('.').next().and_then(|major| major.parse::<u32>().ok());
    let is_old = major.is_some_and(|major| major < FIRST_VERSION_THAT_CHECKS_CAPABILITIES);
    missing
        .iter()
        .filter(|name| is_old && !UNKNOWN_TO_OLD_VERSIONS.contains(name))
        .map(|&name| name.to_owned())
        .collect()
}

/// The host's devices, except those that each container gets its own instance of.
fn devices(dir: &Path) -> Vec<DeviceMapping> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let Ok(kind) = entry.file_type() else { continue };
        if ["console", "mqueue", "ptmx", "pts", "shm"].iter().any(|own| entry.file_name() == *own) {
            continue;
        }
        if kind.is_dir() {
            found.extend(devices(&entry.path()));
        } else if kind.is_char_device() || kind.is_block_device() {
            let path = Some(entry.path().to_string_lossy().into_owned());
            let cgroup_permissions = Some("rwm".into());
            found.push(DeviceMapping { path_on_host: path.clone(), path_in_container: path, cgroup_permissions });
        }
    }
    found
}

/// In CRI a drop overrides an add; in Docker it is the reverse.
fn added_capabilities(security: &Security) -> Vec<String> {
    let dropped = |name: &str| security.drop_capabilities.iter().any(|drop| drop.eq_ignore_ascii_case(name));
    security.add_capabilities.iter().filter(|name| !dropped(name)).cloned().collect()
}

fn security_options(security: &Security) -> Result<Vec<String>> {
    let mut options = Vec::new();
    match if security.privileged { &Profile::Unconfined } else { &security.seccomp } {
        Profile::Localhost(path) => {
            let profile =
                fs::read_to_string(path).map_err(|error| Error::file("read the seccomp profile", path, error))?;
            options.push(format!("seccomp={profile}"));
        }
        Profile::Unconfined => options.push("seccomp=unconfined".into()),
        Profile::RuntimeDefault => {}
    }
    match &security.apparmor {
        Some(Profile::Unconfined) => options.push("apparmor=unconfined".into()),
        Some(Profile::Localhost(name)) => {
            // Docker would run the container unconfined.
            if !fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|enabled| enabled.starts_with(b"Y")) {
                return Err(Error::Failed(format!(
                    "the AppArmor profile {name:?} cannot be applied: this machine has no AppArmor"
                )));
            }
            options.push(format!("apparmor={name}"));
        }
        None if security.privileged => options.push("apparmor=unconfined".into()),
        Some(Profile::RuntimeDefault) | None => {}
    }
    if security.no_new_privileges {
        options.push("no-new-privileges".into());
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_old_docker_drops_missing_capabilities_and_only_those_that_it_knows() {
        let missing = ["SYS_RESOURCE", "PERFMON", "BPF", "CHECKPOINT_RESTORE"];
        assert_eq!(capabilities_to_drop("20.10.24+dfsg1", &missing), ["SYS_RESOURCE"]);
        assert!(capabilities_to_drop("23.0.0", &missing).is_empty());
    }
}

//! A container's security settings as Docker takes them, with CRI's meaning where Docker's differs.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use bollard::models::{DeviceMapping, HostConfig, HostConfigCgroupnsModeEnum};

use super::Docker;
use crate::{Error, Profile, Result, SeLinuxOptions, Security, daemon};

impl Docker {
    pub(super) fn apply_security(&self, security: &Security, mut config: HostConfig) -> Result<HostConfig> {
        // Docker adds the primary group itself, and keeps repeated ones.
        let groups = security.supplemental_groups.iter().filter(|group| Some(**group) != security.group);
        config.group_add = Some(BTreeSet::from_iter(groups).into_iter().map(i64::to_string).collect());
        config.readonly_rootfs = Some(security.read_only_root);
        let labels = match security.privileged {
            true => Vec::from_iter(self.has_selinux.then(|| "label=disable".to_owned())),
            false => self.selinux_options(security.selinux.as_ref()),
        };
        config.security_opt = Some([security_options(security)?, labels].concat());
        let unsupported = self.features.get().unsupported_capabilities;
        let missing = capabilities_to_drop(unsupported, &self.restrictions.missing_capabilities);
        if !security.privileged {
            let (added, dropped) = capabilities(security, unsupported);
            config.cap_add = Some(added);
            config.cap_drop = Some([dropped, missing].concat());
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

    /// Given none, Docker copies the label of the sandbox, whose IPC namespace the container shares.
    pub(super) fn selinux_options(&self, options: Option<&SeLinuxOptions>) -> Vec<String> {
        options.filter(|_| self.has_selinux).map(label_options).unwrap_or_default()
    }
}

fn label_options(options: &SeLinuxOptions) -> Vec<String> {
    let SeLinuxOptions { user, role, r#type, level } = options;
    let parts = [("user", user), ("role", role), ("type", r#type), ("level", level)];
    parts.iter().filter(|(_, value)| !value.is_empty()).map(|(part, value)| format!("label={part}:{value}")).collect()
}

/// The names to add, and those to drop. Docker refuses a name that it does not know, where CRI ignores it. In CRI a drop
/// overrides an add; in Docker it is the reverse.
fn capabilities(security: &Security, unsupported: &[&str]) -> (Vec<String>, Vec<String>) {
    let known = |names: &[String]| {
        let is_known =
            |name: &String| name == "ALL" || daemon::is_capability(name) && !unsupported.contains(&name.as_str());
        Vec::from_iter(names.iter().map(|name| name.to_uppercase()).filter(is_known))
    };
    let (mut added, dropped) = (known(&security.add_capabilities), known(&security.drop_capabilities));
    added.retain(|name| !dropped.contains(name));
    (added, dropped)
}

/// The capabilities that the daemon lacks and would request anyway. The versions that do not support every capability
/// also take "all capabilities" to mean all that they know.
fn capabilities_to_drop(unsupported: &[&str], missing: &[&str]) -> Vec<String> {
    let requested = missing.iter().filter(|name| !unsupported.is_empty() && !unsupported.contains(name));
    requested.map(|&name| name.to_owned()).collect()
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
    let has_apparmor = || fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|text| text.starts_with(b"Y"));
    match &security.apparmor {
        Some(Profile::Unconfined) => options.push("apparmor=unconfined".into()),
        Some(Profile::Localhost(name)) if has_apparmor() => options.push(format!("apparmor={name}")),
        // Docker would run the container unconfined.
        Some(Profile::Localhost(name)) => {
            let cause = "this machine has no AppArmor";
            return Err(Error::Failed(format!("the AppArmor profile {name:?} cannot be applied: {cause}")));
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
        let missing = ["SYS_RESOURCE", "BPF"];
        assert_eq!(capabilities_to_drop(&["BPF"], &missing), ["SYS_RESOURCE"]);
        assert!(capabilities_to_drop(&[], &missing).is_empty());
    }

    #[test]
    fn names_that_docker_would_refuse_are_left_out_and_a_drop_overrides_an_add() {
        let names = |names: &[&str]| Vec::from_iter(names.iter().map(|&name| name.to_owned()));
        let security = Security {
            add_capabilities: names(&["net_admin", "KILL", "BPF", "NOPE", ""]),
            drop_capabilities: names(&["ALL", "KILL", "PERFMON", "SYS_CHROT"]),
            ..Security::default()
        };
        assert_eq!(capabilities(&security, &["BPF", "PERFMON"]), (names(&["NET_ADMIN"]), names(&["ALL", "KILL"])));
        assert_eq!(capabilities(&security, &[]), (names(&["NET_ADMIN", "BPF"]), names(&["ALL", "KILL", "PERFMON"])));
    }

    #[test]
    fn only_the_parts_of_a_label_that_are_set_are_passed() {
        let options = SeLinuxOptions { r#type: "spc_t".into(), level: "s0:c1,c2".into(), ..<_>::default() };
        assert_eq!(label_options(&options), ["label=type:spc_t", "label=level:s0:c1,c2"]);
    }
}

//! A container's security context. Its own settings override the pod's, field by field.

use std::fs;
use std::sync::LazyLock;

use k8s_openapi::api::core::v1::{Container, Pod, SELinuxOptions};
use mesolet_pod::PodExt;
use mesolet_runtime::{Image, Profile, SeLinuxOptions, Security, User};

use super::{NonRootViolation, SpecError};
use crate::pod_context::PodContext;

const MASKED_PATHS: [&str; 12] = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];
const READ_ONLY_PATHS: [&str; 5] = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

/// `MASKED_PATHS`, and each processor's thermal counters, through which containers could signal to each other.
static ALL_MASKED_PATHS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let processors = fs::read_dir("/sys/devices/system/cpu").into_iter().flatten().flatten();
    let counters = processors.map(|entry| entry.path().join("thermal_throttle")).filter(|path| path.exists());
    MASKED_PATHS.map(str::to_owned).into_iter().chain(counters.map(|path| path.display().to_string())).collect()
});

pub(super) fn has_strict_groups(pod: &Pod) -> bool {
    let security = pod.pod_spec().security_context.as_ref();
    security.is_some_and(|security| security.supplemental_groups_policy.as_deref() == Some("Strict"))
}

pub(crate) fn is_privileged(container: &Container) -> bool {
    container.security_context.as_ref().is_some_and(|security| security.privileged == Some(true))
}

pub(super) fn build(context: &PodContext<'_>, container: &Container, image: &Image) -> Result<Security, SpecError> {
    let pod_level = context.pod.pod_spec().security_context.clone().unwrap_or_default();
    let container_level = container.security_context.clone().unwrap_or_default();
    let user = container_level.run_as_user.or(pod_level.run_as_user);
    let group = container_level.run_as_group.or(pod_level.run_as_group);
    let image_user = image.user.clone().unwrap_or(User::Id(0));
    if container_level.run_as_non_root.or(pod_level.run_as_non_root) == Some(true) {
        let name = context.pod.full_name();
        let (pod, container) = (format!("{}_{}({})", name.name, name.namespace, context.uid), container.name.clone());
        check_not_root(user, &image_user).map_err(|violation| SpecError::RunAsNonRoot { violation, pod, container })?;
    }
    // The runtime may have been replaced since the pod was admitted, and an old one would ignore the field.
    let strict_groups = has_strict_groups(context.pod);
    if strict_groups && !context.runtime.supplemental_groups_policy {
        return Err(SpecError::NoStrictGroups);
    }
    let privileged = is_privileged(container);
    let has_user_namespace = context.pod.pod_spec().host_users == Some(false);
    let unmasked = privileged || has_user_namespace && container_level.proc_mount.as_deref() == Some("Unmasked");
    let capabilities = container_level.capabilities.unwrap_or_default();
    let add_capabilities = capabilities_to_add(capabilities.add.unwrap_or_default());
    for name in add_capabilities.iter().filter(|name| context.runtime.unsupported_capabilities.contains(&name.as_str()))
    {
        let message = format!("container {} starts without {name}: the runtime is too old to grant it", container.name);
        context.events.warning("IgnoredField", message);
    }
    let seccomp = container_level.seccomp_profile.or(pod_level.seccomp_profile).map(|seccomp| {
        let file = || context.node.root_dir().join("seccomp").join(seccomp.localhost_profile.unwrap_or_default());
        profile(&seccomp.type_, file)
    });
    let extra_groups = pod_level.supplemental_groups.unwrap_or_default();
    Ok(Security {
        // Runtimes take a group only together with a user.
        user: user.map(User::Id).or(group.map(|_| image_user)),
        group,
        supplemental_groups: pod_level.fs_group.into_iter().chain(extra_groups).collect(),
        strict_groups,
        privileged,
        add_capabilities,
        drop_capabilities: capabilities_to_drop(capabilities.drop.unwrap_or_default()),
        read_only_root: container_level.read_only_root_filesystem == Some(true),
        no_new_privileges: container_level.allow_privilege_escalation == Some(false),
        seccomp: seccomp.unwrap_or(Profile::Unconfined),
        apparmor: apparmor(context.pod, container),
        selinux: container_level.se_linux_options.or(pod_level.se_linux_options).map(selinux),
        masked_paths: if unmasked { Vec::new() } else { ALL_MASKED_PATHS.clone() },
        read_only_paths: if unmasked { Vec::new() } else { READ_ONLY_PATHS.map(str::to_owned).into() },
    })
}

pub(super) fn selinux(options: SELinuxOptions) -> SeLinuxOptions {
    let parts = [options.user, options.role, options.type_, options.level];
    let [user, role, r#type, level] = parts.map(Option::unwrap_or_default);
    SeLinuxOptions { user, role, r#type, level }
}

/// containerd adds `CAP_` to every name, so under upstream a name that has the prefix already grants nothing. A policy
/// that forbids `NET_ADMIN` relies on that.
fn capabilities_to_add(names: Vec<String>) -> Vec<String> {
    names.iter().map(|name| name.to_uppercase()).filter(|name| !name.starts_with("CAP_")).collect()
}

/// Upstream also ignores a dropped name with the `CAP_` prefix. Here it is dropped, which can only be safer.
fn capabilities_to_drop(names: Vec<String>) -> Vec<String> {
    names.iter().map(|name| name.to_uppercase().trim_start_matches("CAP_").to_owned()).collect()
}

fn check_not_root(user: Option<i64>, image_user: &User) -> Result<(), NonRootViolation> {
    match (user, image_user) {
        (Some(0), _) => Err(NonRootViolation::RootUser),
        (None, User::Id(0)) => Err(NonRootViolation::RootImage),
        (None, User::Name(name)) => Err(NonRootViolation::NamedUser(name.clone())),
        // Runtimes keep 32 bits of an ID, so a larger one could be truncated to 0.
        (None, User::Id(id)) if i32::try_from(*id).is_err() || *id < 0 => Err(NonRootViolation::InvalidUserId(*id)),
        _ => Ok(()),
    }
}

/// The container's field, else its annotation, else the pod's field.
pub(super) fn apparmor(pod: &Pod, container: &Container) -> Option<Profile<String>> {
    let annotated = || {
        let key = format!("container.apparmor.security.beta.kubernetes.io/{}", container.name);
        Some(match pod.metadata.annotations.as_ref()?.get(&key)?.as_str() {
            "unconfined" => Profile::Unconfined,
            value if let Some(name) = value.strip_prefix("localhost/") => Profile::Localhost(name.into()),
            _ => Profile::RuntimeDefault,
        })
    };
    let container_level = container.security_context.as_ref().and_then(|security| security.app_armor_profile.as_ref());
    let pod_level = pod.pod_spec().security_context.as_ref().and_then(|security| security.app_armor_profile.as_ref());
    let [container_level, pod_level] = [container_level, pod_level]
        .map(|field| field.map(|field| profile(&field.type_, || field.localhost_profile.clone().unwrap_or_default())));
    container_level.or_else(annotated).or(pod_level)
}

fn profile<T>(kind: &str, localhost: impl FnOnce() -> T) -> Profile<T> {
    match kind {
        "Unconfined" => Profile::Unconfined,
        "Localhost" => Profile::Localhost(localhost()),
        _ => Profile::RuntimeDefault,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn run_as_non_root_accepts_only_a_numeric_user_other_than_root() {
        assert!(check_not_root(Some(1000), &User::Id(0)).is_ok());
        assert!(check_not_root(None, &User::Id(1000)).is_ok());
        assert!(check_not_root(Some(0), &User::Id(1000)).is_err());
        for image_user in [User::Id(0), User::Id(1 << 32), User::Name("nobody".to_owned())] {
            assert!(check_not_root(None, &image_user).is_err(), "{image_user:?}");
        }
    }
}

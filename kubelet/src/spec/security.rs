//! Who a container runs as, and what it may do. A container's setting overrides the pod's, field by field.

use k8s_openapi::api::core::v1::{Container, Pod};
use mesolet_pod::PodExt;
use mesolet_runtime::{Image, Profile, Security, User};

use crate::pod_context::PodContext;

const MASKED: [&str; 12] = [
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
const READ_ONLY: [&str; 5] = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

pub(crate) fn is_privileged(container: &Container) -> bool {
    container.security_context.as_ref().is_some_and(|security| security.privileged == Some(true))
}

pub(super) fn of(context: &PodContext<'_>, container: &Container, image: &Image) -> Result<Security, String> {
    let of_pod = context.pod.pod_spec().security_context.clone().unwrap_or_default();
    let own = container.security_context.clone().unwrap_or_default();
    let (user, group) = (own.run_as_user.or(of_pod.run_as_user), own.run_as_group.or(of_pod.run_as_group));
    let image_user = image.user.clone().unwrap_or(User::Id(0));
    if own.run_as_non_root.or(of_pod.run_as_non_root) == Some(true) {
        let name = context.pod.full_name();
        let place =
            format!("pod: \"{}_{}({})\", container: {}", name.name, name.namespace, context.uid, container.name);
        check_not_root(user, &image_user).map_err(|breach| format!("{breach} ({place})"))?;
    }
    let privileged = is_privileged(container);
    let paths = |paths: &[&str]| paths.iter().filter(|_| !privileged).map(|&path| path.to_owned()).collect();
    let capabilities = own.capabilities.unwrap_or_default();
    let seccomp = own.seccomp_profile.or(of_pod.seccomp_profile).map_or(Profile::Unconfined, |seccomp| {
        let file = || context.node.root_dir().join("seccomp").join(seccomp.localhost_profile.unwrap_or_default());
        profile(&seccomp.type_, file)
    });
    Ok(Security {
        // Runtimes take a group only together with a user.
        user: user.map(User::Id).or(group.map(|_| image_user)),
        group,
        supplemental_groups: of_pod
            .fs_group
            .into_iter()
            .chain(of_pod.supplemental_groups.into_iter().flatten())
            .collect(),
        privileged,
        add_capabilities: added(capabilities.add.unwrap_or_default()),
        drop_capabilities: dropped(capabilities.drop.unwrap_or_default()),
        read_only_root: own.read_only_root_filesystem == Some(true),
        no_new_privileges: own.allow_privilege_escalation == Some(false),
        seccomp,
        apparmor: apparmor(context.pod, container),
        masked_paths: paths(&MASKED),
        read_only_paths: paths(&READ_ONLY),
    })
}

/// containerd puts `CAP_` before every name, so upstream grants nothing for one that has it already. A policy that
/// forbids `NET_ADMIN` relies on that.
fn added(names: Vec<String>) -> Vec<String> {
    names.iter().map(|name| name.to_uppercase()).filter(|name| !name.starts_with("CAP_")).collect()
}

/// Upstream ignores `CAP_` names here too. They are dropped all the same, which can only be safer.
fn dropped(names: Vec<String>) -> Vec<String> {
    names.iter().map(|name| name.to_uppercase().trim_start_matches("CAP_").to_owned()).collect()
}

fn check_not_root(user: Option<i64>, image_user: &User) -> Result<(), String> {
    match (user, image_user) {
        (Some(0), _) => Err("container's runAsUser breaks non-root policy".to_owned()),
        (None, User::Id(0)) => Err("container has runAsNonRoot and image will run as root".to_owned()),
        (None, User::Name(name)) => Err(format!(
            "container has runAsNonRoot and image has non-numeric user ({name}), cannot verify user is non-root"
        )),
        // Runtimes keep 32 bits of an ID, so a larger one could come out as root.
        (None, User::Id(id)) if i32::try_from(*id).is_err() || *id < 0 => {
            Err(format!("container has runAsNonRoot and image has an invalid user ID ({id})"))
        }
        _ => Ok(()),
    }
}

/// The container's field, else its annotation, else the pod's field.
pub(super) fn apparmor(pod: &Pod, container: &Container) -> Option<Profile<String>> {
    let annotated = || {
        let key = format!("container.apparmor.security.beta.kubernetes.io/{}", container.name);
        Some(match pod.metadata.annotations.as_ref()?.get(&key)?.as_str() {
            "unconfined" => Profile::Unconfined,
            value => {
                value.strip_prefix("localhost/").map_or(Profile::RuntimeDefault, |name| Profile::Localhost(name.into()))
            }
        })
    };
    let own = container.security_context.as_ref().and_then(|security| security.app_armor_profile.as_ref());
    let of_pod = pod.pod_spec().security_context.as_ref().and_then(|security| security.app_armor_profile.as_ref());
    let [own, of_pod] = [own, of_pod]
        .map(|field| field.map(|field| profile(&field.type_, || field.localhost_profile.clone().unwrap_or_default())));
    own.or_else(annotated).or(of_pod)
}

fn profile<T>(kind: &str, local: impl FnOnce() -> T) -> Profile<T> {
    match kind {
        "Unconfined" => Profile::Unconfined,
        "Localhost" => Profile::Localhost(local()),
        _ => Profile::RuntimeDefault,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_user_that_is_surely_not_root_passes() {
        assert!(check_not_root(Some(1000), &User::Id(0)).is_ok());
        assert!(check_not_root(None, &User::Id(1000)).is_ok());
        assert!(check_not_root(Some(0), &User::Id(1000)).is_err());
        for image_user in [User::Id(0), User::Id(1 << 32), User::Name("nobody".to_owned())] {
            assert!(check_not_root(None, &image_user).is_err(), "{image_user:?}");
        }
    }
}

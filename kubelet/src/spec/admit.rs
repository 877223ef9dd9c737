//! Checks the privileges that a pod asks for against the node's settings.

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use mesolet_config::AdmissionConfig;
use mesolet_pod::{PodExt, Problem, support};
use mesolet_podsource::Source;
use mesolet_runtime::{Profile, RuntimeFeatures};

use super::{SpecError, security};
use crate::pod_error::{PodError, Reason};

const SAFE_SYSCTLS: [&str; 12] = [
    "kernel.shm_rmid_forced",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_wmem",
];

/// `is_scheduled` is true if a scheduler placed the pod on this node.
pub(crate) fn admit(pod: &Pod, source: Source, is_scheduled: bool, settings: &AdmissionConfig) -> Result<(), PodError> {
    // An API server has applied its own admission policy to the pod.
    let (spec, from_api_server) = (pod.pod_spec(), source == Source::ApiServer);
    if let Some(container) = pod.all_containers().find(|container| security::is_privileged(container))
        && !settings.allow_privileged.unwrap_or(from_api_server)
    {
        let message =
            format!("container {} sets securityContext.privileged, which needs --allow-privileged", container.name);
        return Err(PodError::new(Reason::Forbidden, message));
    }
    for (field, requested, flag, sources) in [
        ("hostNetwork", spec.host_network, "--host-network-sources", &settings.host_network_sources),
        ("hostPID", spec.host_pid, "--host-pid-sources", &settings.host_pid_sources),
        ("hostIPC", spec.host_ipc, "--host-ipc-sources", &settings.host_ipc_sources),
    ] {
        let allowed_by_default = is_scheduled || source == Source::File;
        let allowed = sources.as_ref().map_or(allowed_by_default, |sources| sources.0.contains(&source));
        if requested == Some(true) && !allowed {
            let message = format!("spec.{field} needs the pod's source, {source}, in {flag}");
            return Err(PodError::new(Reason::Forbidden, message));
        }
    }
    for sysctl in spec.security_context.iter().flat_map(|security| security.sysctls.iter().flatten()) {
        if let Some(cause) = why_forbidden(&normalize_sysctl(&sysctl.name), pod, &settings.allowed_unsafe_sysctls) {
            return Err(PodError::new(Reason::SysctlForbidden, format!("forbidden sysctl: {:?} {cause}", sysctl.name)));
        }
    }
    let mut profiles = pod.all_containers().filter_map(|container| security::apparmor(pod, container));
    let has_apparmor = || std::fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|on| on.starts_with(b"Y"));
    if profiles.any(|profile| profile != Profile::Unconfined) && !has_apparmor() {
        return Err(PodError::new(Reason::AppArmor, "Cannot enforce AppArmor: AppArmor is not enabled on the host"));
    }
    Ok(())
}

/// Rejects a pod with `Strict` groups if the runtime cannot apply them. Upstream checks no other feature of the runtime
/// at admission.
pub(crate) fn check_runtime_features(pod: &Pod, runtime: &RuntimeFeatures) -> Result<(), PodError> {
    if security::has_strict_groups(pod) && !runtime.supplemental_groups_policy {
        return Err(PodError::new(Reason::SupplementalGroupsPolicyNotSupported, SpecError::NoStrictGroups));
    }
    Ok(())
}

/// An ephemeral container is added after its pod was admitted, and must pass the same checks. Returns its fields that
/// have no effect.
pub(crate) fn admit_ephemeral(
    pod: &Pod,
    container: &Container,
    settings: &AdmissionConfig,
) -> Result<Vec<Problem>, PodError> {
    let spec = PodSpec { containers: vec![container.clone()], ..<_>::default() };
    let alone = Pod { metadata: pod.metadata.clone(), spec: Some(spec), status: None };
    let review = support::review_ephemeral(pod, container);
    match review.refusals.first() {
        Some(refusal) => Err(PodError::new(Reason::UnsupportedField, refusal)),
        None => admit(&alone, Source::ApiServer, true, settings).map(|()| review.warnings),
    }
}

fn why_forbidden(name: &str, pod: &Pod, allowed_unsafe: &[String]) -> Option<&'static str> {
    let matches =
        |pattern: String| pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix));
    let is_network = name.starts_with("net.");
    let is_ipc = name == "kernel.sem" || ["kernel.shm", "kernel.msg", "fs.mqueue."].iter().any(|p| name.starts_with(p));
    let listed =
        SAFE_SYSCTLS.contains(&name) || allowed_unsafe.iter().any(|pattern| matches(normalize_sysctl(pattern)));
    if !listed || !(is_network || is_ipc) {
        Some("not allowlisted")
    } else if is_network && pod.uses_host_network() {
        Some("not allowed with host net enabled")
    } else if is_ipc && pod.pod_spec().host_ipc == Some(true) {
        Some("not allowed with host ipc enabled")
    } else {
        None
    }
}

/// Converts a sysctl's name to the form with dots. If the first separator is a slash, a dot is part of a component, as
/// in `net/ipv4/conf/eth0.1/rp_filter`.
pub(super) fn normalize_sysctl(name: &str) -> String {
    let swap = |c| match c {
        '/' => '.',
        '.' => '/',
        c => c,
    };
    let has_slashes = name.chars().find(|c| matches!(c, '.' | '/')) == Some('/');
    if has_slashes { name.chars().map(swap).collect() } else { name.to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Fixture;

    fn allows(spec: &str, source: Source, flags: &[(&str, &str)]) -> bool {
        let fixture = Fixture::new(
            &format!("metadata: {{name: p}}\nspec: {{containers: [{{name: m, image: i}}], {spec}}}"),
            flags,
        );
        admit(fixture.bundle.pod(), source, source == Source::ApiServer, &fixture.settings.admission).is_ok()
    }

    #[test]
    fn privilege_needs_the_flag_unless_an_api_server_admitted_the_pod() {
        let spec = "initContainers: [{name: i, image: i, securityContext: {privileged: true}}]";
        assert!(!allows(spec, Source::File, &[]));
        assert!(allows(spec, Source::File, &[("allow-privileged", "true")]));
        assert!(allows(spec, Source::ApiServer, &[]));
        assert!(!allows(spec, Source::ApiServer, &[("allow-privileged", "false")]));
    }

    #[test]
    fn each_host_namespace_is_allowed_by_source() {
        for (spec, flag) in [
            ("hostNetwork: true", "host-network-sources"),
            ("hostPID: true", "host-pid-sources"),
            ("hostIPC: true", "host-ipc-sources"),
        ] {
            assert!(allows(spec, Source::File, &[]) && !allows(spec, Source::Url, &[]));
            assert!(allows(spec, Source::Url, &[(flag, "etcd,http")]) && allows(spec, Source::Push, &[(flag, "*")]));
            assert!(!allows(spec, Source::File, &[(flag, "")]) && !allows(spec, Source::ApiServer, &[(flag, "file")]));
        }
    }

    #[test]
    fn strict_groups_need_a_runtime_that_has_them() {
        let spec = "{containers: [{name: m, image: i}], securityContext: {supplementalGroupsPolicy: Strict}}";
        let bundle = crate::testing::bundle(&format!("metadata: {{name: p}}\nspec: {spec}"));
        let reason = |supplemental_groups_policy| {
            let runtime = RuntimeFeatures { supplemental_groups_policy, ..<_>::default() };
            check_runtime_features(bundle.pod(), &runtime).err().map(|error| error.reason)
        };
        assert_eq!([reason(true), reason(false)], [None, Some(Reason::SupplementalGroupsPolicyNotSupported)]);
    }

    #[test]
    fn a_sysctl_must_be_listed_and_belong_to_a_namespace() {
        let setting = |name| format!("securityContext: {{sysctls: [{{name: {name}, value: '1'}}]}}");
        assert!(allows(&setting("net/ipv4/tcp_syncookies"), Source::File, &[]));
        assert!(!allows(&setting("net.core.somaxconn"), Source::File, &[]));
        assert!(allows(&setting("net.core.somaxconn"), Source::File, &[("allowed-unsafe-sysctls", "net.core.*")]));
        assert!(!allows(&setting("vm.swappiness"), Source::File, &[("allowed-unsafe-sysctls", "*")]));
    }
}

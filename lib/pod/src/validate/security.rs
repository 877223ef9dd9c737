//! Security contexts and the host's namespaces.

use super::all_containers;
use super::syntax::{DESCENDING_PATH, SYSCTL_NAME, UNPADDED};
use crate::field::{Check, Field};

const APP_ARMOR_ANNOTATION: &str = "container.apparmor.security.beta.kubernetes.io/";
const ID_RANGE: std::ops::RangeInclusive<i64> = 0..=i32::MAX as i64;

pub(super) fn check_pod(spec: &Field) {
    let context = spec.get("securityContext");
    check_common_context(&context, spec);
    context.get("fsGroup").within(ID_RANGE);
    context.each("supplementalGroups").for_each(|group| group.within(ID_RANGE));
    context.get("fsGroupChangePolicy").one_of(&["Always", "OnRootMismatch"]);
    context.get("supplementalGroupsPolicy").one_of(&["Merge", "Strict"]);
    context.get("seLinuxChangePolicy").one_of(&["Recursive"]);
    context.get("sysctls").unique_by("name");
    for name in context.each("sysctls").filter_map(|sysctl| sysctl.required("name")) {
        name.must_be(&SYSCTL_NAME);
        let dotted = name.text().replace('/', ".");
        let is_ipc = ["kernel.shm", "kernel.msg", "kernel.sem", "fs.mqueue."].iter().any(|ipc| dotted.starts_with(ipc));
        for (applies, namespace) in [(dotted.starts_with("net."), "hostNetwork"), (is_ipc, "hostIPC")] {
            if applies && spec.get(namespace).is_true() {
                name.fail(format!("may not be set when {namespace} is true: it would change the host"));
            }
        }
    }
    let shares = spec.get("shareProcessNamespace");
    shares.fail_if(shares.is_true() && spec.get("hostPID").is_true(), "may not be true together with hostPID");
    if spec.get("hostUsers").is_false() {
        all_containers(spec).for_each(|container| container.forbid("volumeDevices", "when hostUsers is false"));
        for namespace in ["hostNetwork", "hostPID", "hostIPC"].map(|name| spec.get(name)) {
            namespace.fail_if(namespace.is_true(), "may not be true when hostUsers is false");
        }
    }
}

pub(super) fn check_container(context: &Field, spec: &Field) {
    check_common_context(context, spec);
    let proc_mount = context.get("procMount");
    proc_mount.one_of(&["Default", "Unmasked"]);
    let lacks_user_namespace = proc_mount.text() == "Unmasked" && !spec.get("hostUsers").is_false();
    proc_mount.fail_if(lacks_user_namespace, "may be Unmasked only when hostUsers is false");
    let escalation = context.get("allowPrivilegeEscalation");
    let is_admin = context.get("capabilities").each("add").any(|capability| capability.text() == "CAP_SYS_ADMIN");
    let conflicts = escalation.is_false() && (context.get("privileged").is_true() || is_admin);
    escalation.fail_if(conflicts, "may not be false in a container that is privileged or has CAP_SYS_ADMIN");
}

/// The fields that a pod's security context and a container's both have.
fn check_common_context(context: &Field, spec: &Field) {
    context.get("runAsUser").within(ID_RANGE);
    context.get("runAsGroup").within(ID_RANGE);
    for (name, syntax) in [("seccompProfile", &DESCENDING_PATH), ("appArmorProfile", &UNPADDED)] {
        let Some(profile) = context.present(name) else { continue };
        profile.required("type").one_of(&["Localhost", "RuntimeDefault", "Unconfined"]);
        if profile.get("type").text() == "Localhost" {
            profile.required("localhostProfile").must_be(syntax);
        } else if let Some(file) = profile.present("localhostProfile") {
            file.fail("may be set only when type is Localhost");
        }
    }
    if spec.get("os").get("name").text() == "linux" {
        context.forbid("windowsOptions", "when os.name is linux");
    }
}

/// The deprecated AppArmor and seccomp annotations.
pub(super) fn check_annotations(pod: &Field) {
    for (key, value) in pod.get("metadata").get("annotations").entries() {
        let local_profile = value.text().strip_prefix("localhost/");
        if let Some(name) = key.strip_prefix(APP_ARMOR_ANNOTATION) {
            if !all_containers(&pod.get("spec")).any(|container| container.get("name").text() == name) {
                value.fail("names no container of the pod");
            } else if local_profile.is_none() {
                value.one_of(&["", "runtime/default", "unconfined", "localhost/NAME"]);
            }
        } else if crate::support::is_seccomp_annotation(key) {
            match local_profile {
                Some(file) => value.check_text(file, &DESCENDING_PATH),
                None => value.one_of(&["runtime/default", "docker/default", "unconfined", "localhost/FILE"]),
            }
        }
    }
}

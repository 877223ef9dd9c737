//! Fixes for pods that ask for something that their node's container runtime lacks. Only the message tells.

use k8s_openapi::api::core::v1::Pod;
use mesolet_pod::PodExt;

/// How containerd, and old and new versions of Docker, refuse a handler that they do not have.
const UNKNOWN_HANDLER: [&str; 3] = ["no runtime for", "Unknown runtime specified", "unknown or invalid runtime name"];

/// `None` if the kubelet's `message` is about something else.
pub(super) fn fixes(message: &str, pod: &Pod, node: &str) -> Option<[String; 2]> {
    let class = pod.pod_spec().runtime_class_name.as_deref();
    let upgrade = |runtime: &str| format!("Or run it on a node with {runtime}.");
    Some(if message.contains("recursive read-only") {
        [
            "Set recursiveReadOnly: IfPossible in its volumeMount, or remove the field.".to_owned(),
            upgrade("containerd 2 or Docker 25, runc 1.1 and Linux 5.12, or later ones"),
        ]
    } else if message.contains("SupplementalGroupsPolicy=Strict") {
        ["Remove supplementalGroupsPolicy: Strict from its securityContext.".to_owned(), upgrade("containerd 2")]
    } else if message.contains("does not support user namespaces") {
        let other = class.map(|class| format!("Or use a RuntimeClass other than {class}, on containerd 2."));
        let other = other.unwrap_or_else(|| upgrade("containerd 2 and runc 1.2, or later ones"));
        ["Remove hostUsers: false from the pod.".to_owned(), other]
    } else if message.contains("runtimeclass.node.k8s.io") && message.contains("not found") {
        [
            format!("Create the RuntimeClass {}. The pod then starts by itself.", class?),
            "Or remove the pod's runtimeClassName.".to_owned(),
        ]
    } else if UNKNOWN_HANDLER.iter().any(|phrase| message.contains(phrase)) {
        [
            format!("Add the handler of the RuntimeClass {} to the container runtime on {node}.", class?),
            "Or correct the class's handler, or give the class a scheduling.nodeSelector for the nodes that have it."
                .to_owned(),
        ]
    } else {
        return None;
    })
}

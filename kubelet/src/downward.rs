//! The downward API: a pod's own fields and resources, as text.

use std::collections::BTreeMap;
use std::fmt::Write;

use k8s_openapi::api::core::v1::{Container, ObjectFieldSelector, ResourceFieldSelector};
use mesolet_pod::requests::{self, CPU, EPHEMERAL_STORAGE, MEMORY};
use mesolet_pod::{InvalidQuantity, PodExt, Quantity};

use crate::pod_context::PodContext;

type Result<T> = std::result::Result<T, DownwardError>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum DownwardError {
    #[error("the value has no source that this kubelet supports")]
    NoSource,
    #[error("unsupported fieldPath: {0}")]
    UnsupportedField(String),
    #[error("unsupported container resource: {0}")]
    UnsupportedResource(String),
    #[error("container {0} not found")]
    ContainerNotFound(String),
    #[error("resourceFieldRef needs a containerName here")]
    NoContainerName,
    #[error(transparent)]
    Divisor(#[from] InvalidQuantity),
}

/// A resource is read from `container`, unless the selector names another.
pub(crate) fn value(
    context: &PodContext<'_>,
    container: Option<&Container>,
    field: &Option<ObjectFieldSelector>,
    resource: &Option<ResourceFieldSelector>,
) -> Result<String> {
    match (field, resource) {
        (Some(field), _) => field_value(context, &field.field_path),
        (_, Some(resource)) => quantity(context, container, resource),
        _ => Err(DownwardError::NoSource),
    }
}

fn field_value(context: &PodContext<'_>, path: &str) -> Result<String> {
    let (metadata, name) = (&context.pod.metadata, context.pod.full_name());
    let subscript = |map: &Option<BTreeMap<String, String>>, key: &str| map.as_ref()?.get(key).cloned();
    let pod_ips = || context.pod_ips.iter().map(ToString::to_string);
    Ok(match path.strip_suffix("']").and_then(|path| path.split_once("['")) {
        Some(("metadata.labels", key)) => subscript(&metadata.labels, key).unwrap_or_default(),
        Some(("metadata.annotations", key)) => subscript(&annotations(context), key).unwrap_or_default(),
        _ => match path {
            "metadata.name" => name.name,
            "metadata.namespace" => name.namespace,
            "metadata.uid" => context.uid.to_string(),
            "metadata.labels" => lines(&metadata.labels),
            "metadata.annotations" => lines(&annotations(context)),
            "spec.nodeName" | "spec.host" => context.node.name.clone(),
            "spec.serviceAccountName" => context.pod.pod_spec().service_account_name.clone().unwrap_or_default(),
            "status.hostIP" | "status.hostIPs" => context.node.ip.to_string(),
            "status.podIP" => pod_ips().next().unwrap_or_default(),
            "status.podIPs" => pod_ips().collect::<Vec<_>>().join(","),
            _ => return Err(DownwardError::UnsupportedField(path.to_owned())),
        },
    })
}

/// With the two that the upstream kubelet adds to its own copy of a pod.
fn annotations(context: &PodContext<'_>) -> Option<BTreeMap<String, String>> {
    let mut all = context.pod.metadata.annotations.clone();
    if let Some(seen) = context.seen {
        // The API keeps the pod's start in whole seconds, and the file must not change when the kubelet restarts.
        let added = [("seen", format!("{seen:.0}")), ("source", "api".to_owned())];
        all.get_or_insert_default().extend(added.map(|(key, value)| (format!("kubernetes.io/config.{key}"), value)));
    }
    all
}

fn lines(map: &Option<BTreeMap<String, String>>) -> String {
    map.iter().flatten().map(|(key, value)| format!("{key}={}", quoted(value))).collect::<Vec<_>>().join("\n")
}

/// Quotes as Go's `%q` does, since programs read these files with Go's `Unquote`.
fn quoted(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        let invisible =
            c.is_control() || c.is_whitespace() || matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{feff}');
        _ = match "\x07\x08\x0c\n\r\t\x0b\\\"".find(c) {
            Some(index) => write!(quoted, "\\{}", &"abfnrtv\\\""[index..=index]),
            None if c == ' ' || !invisible => write!(quoted, "{c}"),
            None if c.is_ascii() => write!(quoted, "\\x{:02x}", u32::from(c)),
            None => write!(quoted, "\\u{:04x}", u32::from(c)),
        };
    }
    quoted + "\""
}

fn quantity(context: &PodContext<'_>, own: Option<&Container>, selector: &ResourceFieldSelector) -> Result<String> {
    let container = match selector.container_name.as_deref().filter(|name| !name.is_empty()) {
        Some(name) => {
            let named = context.pod.all_containers().find(|container| container.name == name);
            named.ok_or_else(|| DownwardError::ContainerNotFound(name.to_owned()))?
        }
        None => own.ok_or(DownwardError::NoContainerName)?,
    };
    let is_set = |amount: &Quantity| *amount > Quantity::default();
    let (name, amount) = match selector.resource.split_once('.') {
        Some(("requests", name)) => (name, requests::container_request(container, name)),
        Some(("limits", name)) => {
            let limit = requests::container_limit(container, name).filter(is_set);
            let limit = limit.or_else(|| requests::pod_level_limit(context.pod, name));
            (name, limit.or_else(|| allocatable(context, name)))
        }
        _ => return Err(DownwardError::UnsupportedResource(selector.resource.clone())),
    };
    let divisor = selector.divisor.as_ref().map(Quantity::try_from).transpose()?;
    let (amount, divisor) = (amount.unwrap_or_default(), divisor.filter(is_set));
    let value = match name {
        CPU => amount.millicpus().0.div_ceil(divisor.map_or(1000, |divisor| divisor.millicpus().0)),
        _ => amount.bytes().0.div_ceil(divisor.map_or(1, |divisor| divisor.bytes().0)),
    };
    Ok(value.to_string())
}

fn allocatable(context: &PodContext<'_>, resource: &str) -> Option<Quantity> {
    match resource {
        CPU => Some(Quantity::from_milli(context.machine.allocatable.cpus.0)),
        MEMORY => Some(Quantity::from_bytes(context.machine.allocatable.memory.0)),
        EPHEMERAL_STORAGE => Some(Quantity::from_bytes(crate::stats::file_system(context.node.root_dir())?.0.capacity)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Fixture;

    #[test]
    fn values_are_quoted_as_go_quotes_them() {
        assert_eq!(quoted("say \"hi\"\n\\ \x01\x7f é\u{a0}"), r#""say \"hi\"\n\\ \x01\x7f é\u00a0""#);
    }

    #[test]
    fn resources_round_up_and_an_unset_limit_is_what_the_node_has() {
        let container = "{name: m, image: i, resources: {requests: {cpu: 25m}, limits: {memory: 64Mi}}}";
        let fixture = Fixture::new(&format!("metadata: {{name: p}}\nspec: {{containers: [{container}]}}"), &[]);
        for (resource, divisor, expected) in [
            ("requests.cpu", "0", "1"),
            ("requests.cpu", "1m", "25"),
            ("limits.cpu", "1m", "1500"),
            ("limits.memory", "1M", "68"),
            ("requests.ephemeral-storage", "1", "0"),
        ] {
            let selector = serde_json::json!({"resource": resource, "divisor": divisor, "containerName": "m"});
            let found = quantity(&fixture.context(), None, &serde_json::from_value(selector).unwrap());
            assert_eq!(found.unwrap(), expected, "{resource} by {divisor}");
        }
    }
}

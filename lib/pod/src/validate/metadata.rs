//! Every object's metadata, and ConfigMaps and Secrets. No message here shows a value of their data.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use super::syntax::{ANNOTATION_KEY, DATA_KEY, DNS_LABEL, DNS_SUBDOMAIN, LABEL_VALUE, NAME_PREFIX, QUALIFIED_NAME};
use crate::Problem;
use crate::field::{Check, Field, collect_problems};

const MAX_ANNOTATION_BYTES: usize = 256 << 10;
const MAX_DATA_BYTES: usize = 1 << 20;

pub(super) fn check(metadata: &Field) {
    metadata.required("name").must_be(&DNS_SUBDOMAIN);
    metadata.non_empty("generateName").must_be(&NAME_PREFIX);
    metadata.non_empty("namespace").must_be(&DNS_LABEL);
    labels(&metadata.get("labels"));
    annotations(&metadata.get("annotations"));
    metadata.each("finalizers").for_each(|name| name.must_be(&QUALIFIED_NAME));
    for owner in metadata.each("ownerReferences") {
        for name in ["apiVersion", "kind", "name", "uid"] {
            owner.required(name);
        }
    }
    if let Some(second) = metadata.each("ownerReferences").filter(|owner| owner.get("controller").is_true()).nth(1) {
        second.fail("only one owner may be the controller");
    }
}

pub(super) fn labels(labels: &Field) {
    for (key, value) in labels.entries() {
        value.check_text(key, &QUALIFIED_NAME);
        value.must_be(&LABEL_VALUE);
    }
}

fn annotations(annotations: &Field) {
    for (key, value) in annotations.entries() {
        value.check_text(key, &ANNOTATION_KEY);
        let is_cost = key == "controller.kubernetes.io/pod-deletion-cost";
        let is_plain_number = || value.text().parse::<i32>().is_ok_and(|cost| cost.to_string() == value.text());
        value.fail_if(is_cost && !is_plain_number(), "must be a 32-bit integer");
    }
    let bytes: usize = annotations.entries().map(|(key, value)| key.len() + value.text().len()).sum();
    annotations.fail_if(bytes > MAX_ANNOTATION_BYTES, "may hold at most 256 KiB in all");
}

pub(crate) fn config_map(object: &ConfigMap) -> Vec<Problem> {
    let text = object.data.iter().flatten().map(|(_, value)| value.len());
    let binary = object.binary_data.iter().flatten().map(|(_, value)| value.0.len());
    collect_problems(object, |root| {
        keys_and_size(root, text.chain(binary).sum());
        for (key, value) in root.get("binaryData").entries() {
            value.check_text(key, &DATA_KEY);
            value.fail_if(root.get("data").has(key), "is also a key of data; keep one");
        }
    })
}

pub(crate) fn secret(object: &Secret) -> Vec<Problem> {
    let value = |key: &str| object.data.as_ref().and_then(|data| data.get(key)).map(|value| &value.0[..]);
    collect_problems(object, |root| {
        keys_and_size(root, object.data.iter().flatten().map(|(_, value)| value.0.len()).sum());
        let (data, kind) = (root.get("data"), root.get("type").text());
        let needed: &[&str] = match kind {
            "kubernetes.io/dockercfg" => &[".dockercfg"],
            "kubernetes.io/dockerconfigjson" => &[".dockerconfigjson"],
            "kubernetes.io/ssh-auth" => &["ssh-privatekey"],
            "kubernetes.io/tls" => &["tls.crt", "tls.key"],
            "kubernetes.io/basic-auth" if value("password").is_none() => &["username"],
            _ => &[],
        };
        for key in needed {
            let is_json = |bytes| serde_json::from_slice::<serde_json::Map<_, _>>(bytes).is_ok();
            match value(key) {
                None => data.get(key).fail(format!("is required in a Secret of type {kind}")),
                Some(bytes) => {
                    data.get(key).fail_if(key.starts_with(".docker") && !is_json(bytes), "must hold a JSON object")
                }
            }
        }
    })
}

fn keys_and_size(root: &Field, bytes: usize) {
    check(&root.get("metadata"));
    let data = root.get("data");
    data.entries().for_each(|(key, value)| value.check_text(key, &DATA_KEY));
    data.fail_if(bytes > MAX_DATA_BYTES, format_args!("holds {bytes} bytes; the limit is 1 MiB"));
}

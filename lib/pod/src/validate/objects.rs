//! ConfigMaps and Secrets. No message here shows a value.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use super::metadata;
use super::syntax::DATA_KEY;
use crate::Problem;
use crate::field::{Field, collect_problems};

const MAX_DATA_BYTES: usize = 1 << 20;

pub(crate) fn config_map(object: &ConfigMap) -> Vec<Problem> {
    let text = object.data.iter().flatten().map(|(_, value)| value.len());
    let binary = object.binary_data.iter().flatten().map(|(_, value)| value.0.len());
    collect_problems(object, |root| {
        keys_and_size(root, text.chain(binary).sum());
        for (key, value) in root.get("binaryData").entries() {
            value.check_text(key, &DATA_KEY);
            if root.get("data").has(key) {
                value.fail("is also a key of data; keep one");
            }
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
                Some(bytes) if key.starts_with(".docker") && !is_json(bytes) => {
                    data.get(key).fail("must hold a JSON object");
                }
                Some(_) => {}
            }
        }
    })
}

fn keys_and_size(root: &Field, bytes: usize) {
    metadata::check(&root.get("metadata"));
    let data = root.get("data");
    data.entries().for_each(|(key, value)| value.check_text(key, &DATA_KEY));
    if bytes > MAX_DATA_BYTES {
        data.fail(format!("holds {bytes} bytes; the limit is 1 MiB"));
    }
}

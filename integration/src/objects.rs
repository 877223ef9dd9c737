//! Reads objects straight from an API server. Tests poll a lot, and each `kubectl` costs a tenth of a second of CPU.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use serde_json::Value;

use crate::http;
use crate::wait::wait_for;

const NAMESPACED: bool = true;
const CLUSTER_WIDE: bool = false;

/// For each resource that tests read: its API path, its plural and then the other names that `kubectl` takes, and its
/// scope.
const RESOURCES: &[(&str, &[&str], bool)] = &[
    ("api/v1", &["configmaps", "configmap"], NAMESPACED),
    ("api/v1", &["endpoints"], NAMESPACED),
    ("api/v1", &["events"], NAMESPACED),
    ("api/v1", &["namespaces", "namespace"], CLUSTER_WIDE),
    ("api/v1", &["nodes", "node"], CLUSTER_WIDE),
    ("api/v1", &["persistentvolumeclaims", "pvc"], NAMESPACED),
    ("api/v1", &["persistentvolumes", "pv"], CLUSTER_WIDE),
    ("api/v1", &["pods", "pod"], NAMESPACED),
    ("api/v1", &["replicationcontrollers", "rc"], NAMESPACED),
    ("api/v1", &["resourcequotas", "quota"], NAMESPACED),
    ("api/v1", &["serviceaccounts", "serviceaccount"], NAMESPACED),
    ("api/v1", &["services", "service"], NAMESPACED),
    ("apis/apiregistration.k8s.io/v1", &["apiservices", "apiservice"], CLUSTER_WIDE),
    ("apis/apps/v1", &["daemonsets", "daemonset"], NAMESPACED),
    ("apis/apps/v1", &["deployments", "deployment"], NAMESPACED),
    ("apis/apps/v1", &["replicasets", "replicaset"], NAMESPACED),
    ("apis/autoscaling/v2", &["horizontalpodautoscalers", "hpa"], NAMESPACED),
    ("apis/batch/v1", &["jobs"], NAMESPACED),
    ("apis/certificates.k8s.io/v1", &["certificatesigningrequests"], CLUSTER_WIDE),
    ("apis/coordination.k8s.io/v1", &["leases", "lease"], NAMESPACED),
    ("apis/policy/v1", &["poddisruptionbudgets", "pdb"], NAMESPACED),
    ("apis/rbac.authorization.k8s.io/v1", &["clusterroles", "clusterrole"], CLUSTER_WIDE),
    ("apis/storage.k8s.io/v1", &["csinodes", "csinode"], CLUSTER_WIDE),
];

/// What `kubectl get ARGUMENTS --ignore-not-found -o json` prints, with `null` for an object that does not exist.
/// Waits for an API server that is not ready. The kubeconfig must be JSON, with its certificates inline.
#[track_caller]
pub(crate) fn get(kubeconfig: &Path, arguments: &str) -> Value {
    let kubeconfig: Value = serde_json::from_slice(&fs::read(kubeconfig).unwrap()).unwrap();
    let (cluster, user) = (&kubeconfig["clusters"][0]["cluster"], &kubeconfig["users"][0]["user"]);
    let address = cluster["server"].as_str().unwrap().trim_start_matches("https://");
    let (tls, path) = (tls_config(cluster, user), api_path(arguments));
    let mut object = wait_for(&format!("the API server to answer {path}"), || {
        let reply = http::get_over_tls(address, &path, tls.clone())?;
        if reply.status == 404 { Ok(Value::Null) } else { reply.ok().map(|reply| reply.json()) }
    });
    // Like kubectl, give the items of a list their type, and leave out the managed fields.
    let (version, kind) = (object["apiVersion"].clone(), object["kind"].as_str().unwrap_or_default().to_owned());
    for item in object.get_mut("items").and_then(Value::as_array_mut).into_iter().flatten() {
        (item["apiVersion"], item["kind"]) = (version.clone(), kind.trim_end_matches("List").into());
        remove_managed_fields(item);
    }
    remove_managed_fields(&mut object);
    object
}

fn remove_managed_fields(object: &mut Value) {
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.remove("managedFields");
    }
}

/// `arguments` is `RESOURCE` or `RESOURCE/NAME`, with any of `-n NAMESPACE`, `-A` and `-l SELECTOR`.
fn api_path(arguments: &str) -> String {
    let (mut scope, mut query, mut target) = ("/namespaces/default".to_owned(), String::new(), "");
    let mut words = arguments.split(' ');
    while let Some(word) = words.next() {
        match word {
            "-n" => scope = format!("/namespaces/{}", words.next().unwrap()),
            "-A" => scope.clear(),
            "-l" => query = format!("?labelSelector={}", words.next().unwrap().replace('=', "%3D")),
            _ => target = word,
        }
    }
    let (resource, name) = target.split_at(target.find('/').unwrap_or(target.len()));
    let known = RESOURCES.iter().find(|(_, names, _)| names.contains(&resource));
    let (group, names, namespaced) = known.unwrap_or_else(|| panic!("add {resource:?} to RESOURCES in {}", file!()));
    format!("/{group}{}/{}{name}{query}", if *namespaced { &scope } else { "" }, names[0])
}

fn tls_config(cluster: &Value, user: &Value) -> Arc<ClientConfig> {
    let pem = |field: &Value| BASE64_STANDARD.decode(field.as_str().unwrap()).unwrap();
    let certificate = |field| CertificateDer::from_pem_slice(&pem(field)).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate(&cluster["certificate-authority-data"])).unwrap();
    let key = PrivateKeyDer::from_pem_slice(&pem(&user["client-key-data"])).unwrap();
    let builder = ClientConfig::builder_with_provider(mesolet_daemon::tls::insecure().crypto_provider().clone());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    builder.with_client_auth_cert(vec![certificate(&user["client-certificate-data"])], key).unwrap().into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn kubectls_arguments_become_api_paths() {
        for (arguments, path) in [
            ("pod/web", "/api/v1/namespaces/default/pods/web"),
            ("pods -A", "/api/v1/pods"),
            ("pods -l app=web", "/api/v1/namespaces/default/pods?labelSelector=app%3Dweb"),
            ("-n kube-system lease/a", "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/a"),
            ("node/a", "/api/v1/nodes/a"),
        ] {
            assert_eq!(super::api_path(arguments), path);
        }
    }
}

//! Checks that RBAC grants the scheduler and the nodes the permissions that they need: at startup, for `doctor`, and
//! periodically while the scheduler leads.

use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::ResourceAttributes;
use k8s_openapi::api::core::v1::Namespace;
use kube::api::GetParams;
use kube::{Api, Client};
use mesolet_config::PodNetworkMode;
use mesolet_daemon::Backoff;
use mesolet_kubeapi::{FORBIDDEN_GRACE, explain, is_credential_failure, status_code, watch_as};
use mesolet_network::policy::NAMESPACE;

use super::access_review::{action, denied};
use super::{FrameworkConfigMap, identity, node_permissions};
use crate::Error;
use crate::log::LastWarning;
use crate::network_features::{NetworkFeatures, PolicyEnforcement};

const RECHECK_INTERVAL: Duration = Duration::from_secs(60);
const RECHECK_INTERVAL_WHILE_MISSING: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
enum Scope {
    ClusterWide,
    Namespace(&'static str),
    /// The scheduler's own ConfigMap, or its Lease.
    OwnObject,
    OwnNamespace,
}

/// Group, resource, verbs. `deploy/rbac.yaml` grants these.
type Rule = (&'static str, &'static str, &'static [&'static str], Scope);

const REQUIRED: &[Rule] = &[
    ("", "pods", &["list", "watch", "patch", "delete"], Scope::ClusterWide),
    ("", "pods/binding", &["create"], Scope::ClusterWide),
    ("", "pods/status", &["patch"], Scope::ClusterWide),
    ("", "nodes", &["list", "watch", "create", "patch", "delete"], Scope::ClusterWide),
    ("", "nodes/status", &["patch"], Scope::ClusterWide),
    ("", "events", &["create", "patch"], Scope::ClusterWide),
    ("", "namespaces", &["list", "watch"], Scope::ClusterWide),
    ("", "persistentvolumes", &["list", "watch", "patch"], Scope::ClusterWide),
    ("", "persistentvolumeclaims", &["list", "watch", "patch"], Scope::ClusterWide),
    ("certificates.k8s.io", "certificatesigningrequests", &["create", "list", "watch"], Scope::ClusterWide),
    ("certificates.k8s.io", "certificatesigningrequests/approval", &["patch"], Scope::ClusterWide),
    ("storage.k8s.io", "storageclasses", &["list", "watch"], Scope::ClusterWide),
    ("policy", "poddisruptionbudgets", &["list", "watch"], Scope::ClusterWide),
    ("coordination.k8s.io", "leases", &["create", "patch"], Scope::Namespace("kube-node-lease")),
    ("", "pods/eviction", &["create"], Scope::ClusterWide),
    ("coordination.k8s.io", "leases", &["get", "update"], Scope::OwnObject),
    ("coordination.k8s.io", "leases", &["create"], Scope::OwnNamespace),
    ("", "configmaps", &["get", "update"], Scope::OwnObject),
    ("", "configmaps", &["create"], Scope::OwnNamespace),
    PUBLISH,
];
const PUBLISH: Rule =
    ("", "configmaps", &["get", "list", "watch", "create", "update", "patch", "delete"], Scope::Namespace(NAMESPACE));
const LOAD_BALANCERS: &[Rule] = &[
    ("", "services", &["list", "watch"], Scope::ClusterWide),
    ("", "services/status", &["patch"], Scope::ClusterWide),
    ("discovery.k8s.io", "endpointslices", &["list", "watch"], Scope::ClusterWide),
];
const WATCH_POLICIES: Rule = ("networking.k8s.io", "networkpolicies", &["list", "watch"], Scope::ClusterWide);

/// Waits for an API server that is not up yet, but not for one that refuses the credentials.
pub(super) async fn check(
    client: &Client,
    namespace: &str,
    config_map: &str,
    features: NetworkFeatures,
) -> Result<(), Error> {
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
    let (mut log, mut was_ready, mut denied_since) = (LastWarning::default(), false, None);
    loop {
        let checked = async {
            let features = with_stored_network(client, namespace, config_map, features).await?;
            node_permissions::grant(client, features).await?;
            missing_permissions(client, namespace, config_map, features).await
        };
        let denial = match checked.await {
            Ok(missing) if missing.is_empty() => return Ok(()),
            Ok(missing) => Some(Error::MissingPermissions(missing)),
            Err(error) if status_code(&error) == Some(403) => Some(Error::Api(error.into())),
            Err(error) if matches!(status_code(&error), Some(400..403)) || is_credential_failure(&error) => {
                return Err(Error::Api(error.into()));
            }
            Err(error) => {
                log.warn(format!("waiting for the API server: {}", explain(&error)));
                (was_ready, denied_since) = (false, None);
                None
            }
        };
        // A starting API server denies everything until it has read its RBAC rules.
        if let Some(denial) = denial {
            if was_ready || denied_since.get_or_insert_with(Instant::now).elapsed() > FORBIDDEN_GRACE {
                return Err(denial);
            }
            was_ready = is_ready(client).await;
            if !was_ready {
                log.warn(format!("waiting for the API server, which is not ready: {denial}"));
            }
        }
        tokio::time::sleep(backoff.next_jittered()).await;
    }
}

/// With no `--pod-network`, the cluster keeps the network that its journal names.
async fn with_stored_network(
    client: &Client,
    namespace: &str,
    config_map: &str,
    mut features: NetworkFeatures,
) -> kube::Result<NetworkFeatures> {
    if std::mem::take(&mut features.assumes_network) {
        let stored = match Api::namespaced(client.clone(), namespace).get_opt(config_map).await {
            // The caller reports this as a missing permission.
            Err(error) if status_code(&error) == Some(403) => None,
            stored => stored?,
        };
        if stored.and_then(|it| FrameworkConfigMap::journal_of(&it).ok()?.pod_network) == Some(PodNetworkMode::Cni) {
            features.policy = PolicyEnforcement::LeftToCni;
        }
    }
    Ok(features)
}

async fn is_ready(client: &Client) -> bool {
    let Ok(request) = kube::core::Request::new("").get("readyz", &GetParams::default()) else { return false };
    client.request_text(request).await.is_ok()
}

/// The permissions that a scheduler or its nodes need and lack, but for those that the client's user could grant to
/// nodes. It changes nothing.
pub async fn missing_permissions(
    client: &Client,
    namespace: &str,
    framework: &str,
    features: NetworkFeatures,
) -> kube::Result<Vec<String>> {
    let features = with_stored_network(client, namespace, framework, features).await?;
    let approval = |signer: &str| ResourceAttributes {
        name: Some(signer.to_owned()),
        ..action("certificates.k8s.io", "signers", "approve", None)
    };
    // Check the wildcard first: it lets the user approve both signers, but an access review of either would fail.
    let lacks_wildcard = denied(client, approval("kubernetes.io/*")).await?.is_some();
    let mut rules = REQUIRED.to_vec();
    rules.extend((features.policy != PolicyEnforcement::LeftToCni).then_some(WATCH_POLICIES));
    rules.extend(LOAD_BALANCERS.iter().filter(|_| features.load_balancers));
    let mut required = actions(&rules, (namespace, framework));
    required.extend(identity::SIGNERS.into_iter().filter(|_| lacks_wildcard).map(approval));
    all_missing(client, required, features).await
}

async fn all_missing(
    client: &Client,
    actions: Vec<ResourceAttributes>,
    features: NetworkFeatures,
) -> kube::Result<Vec<String>> {
    let own = try_join_all(actions.into_iter().map(|action| denied(client, action))).await?;
    Ok(own.into_iter().flatten().chain(node_permissions::missing(client, features).await?).collect())
}

/// Deleting the namespace that nodes read from also deletes the Roles in it. This creates them again if the scheduler
/// may, and otherwise logs what to apply.
pub(super) async fn repair_forever(client: Client, features: NetworkFeatures) {
    let mut namespace = watch_as(Api::<Namespace>::all(client.clone()), &format!("metadata.name={NAMESPACE}"), |_| ());
    let (mut interval, mut last_missing) = (RECHECK_INTERVAL, Vec::new());
    loop {
        _ = tokio::time::timeout(interval, namespace.next()).await;
        // An API server that is starting denies everything.
        if !is_ready(&client).await || node_permissions::grant(&client, features).await.is_err() {
            interval = RECHECK_INTERVAL_WHILE_MISSING;
            continue;
        }
        let Ok(missing) = all_missing(&client, actions(&[PUBLISH], ("", "")), features).await else { continue };
        interval = if missing.is_empty() { RECHECK_INTERVAL } else { RECHECK_INTERVAL_WHILE_MISSING };
        if missing != last_missing && missing.is_empty() {
            tracing::info!("the scheduler and the nodes have their permissions again");
        } else if missing != last_missing {
            tracing::error!("{}. Until then, pods may be cut off", Error::MissingPermissions(missing.clone()));
        }
        last_missing = missing;
    }
}

/// `own` is the namespace and name of the scheduler's ConfigMap and Lease.
fn actions(rules: &[Rule], own: (&str, &str)) -> Vec<ResourceAttributes> {
    let each_verb = |(group, resource, verbs, scope): Rule| {
        let (namespace, name) = match scope {
            Scope::ClusterWide => (None, None),
            Scope::Namespace(namespace) => (Some(namespace), None),
            Scope::OwnObject => (Some(own.0), Some(own.1)),
            Scope::OwnNamespace => (Some(own.0), None),
        };
        verbs.iter().map(move |verb| ResourceAttributes {
            name: name.map(str::to_owned),
            ..action(group, resource, verb, namespace)
        })
    };
    rules.iter().copied().flat_map(each_verb).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use axum::Json;
    use axum::http::{StatusCode, Uri};
    use mesolet_kubeapi::{Connection, Rate};
    use serde_json::json;

    use super::*;

    async fn serve(api_server: axum::Router) -> Client {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
        tokio::spawn(axum::serve(listener, api_server).into_future());
        mesolet_daemon::tls::install_provider();
        Connection::new(config).unwrap().client(Rate::UNLIMITED)
    }

    /// The API server answers 403 until it has been asked twice whether it is ready.
    async fn check_while_starting(allowed: bool) -> Result<(), Error> {
        let asked = Arc::new(AtomicUsize::new(0));
        let answer = move |uri: Uri| async move {
            match asked.fetch_add(usize::from(uri.path() == "/readyz"), Ordering::Relaxed) {
                ..2 => (StatusCode::FORBIDDEN, Json(json!({"kind": "Status", "status": "Failure", "code": 403}))),
                _ if uri.path() == "/api/v1/namespaces" => {
                    (StatusCode::OK, Json(json!({"metadata": {}, "items": [{}]})))
                }
                _ if uri.path().contains("/rbac.") => {
                    (StatusCode::FORBIDDEN, Json(json!({"status": "Failure", "code": 403})))
                }
                _ => (StatusCode::OK, Json(json!({"spec": {}, "status": {"allowed": allowed}}))),
            }
        };
        let client = serve(axum::Router::new().fallback(answer)).await;
        let features = NetworkFeatures::new(&Default::default(), &Default::default(), true);
        check(&client, "n", "f", features).await
    }

    #[tokio::test]
    async fn only_a_ready_api_servers_denial_is_final() {
        check_while_starting(true).await.unwrap();
        assert!(matches!(check_while_starting(false).await, Err(Error::MissingPermissions(_))));
    }

    #[tokio::test]
    async fn a_stored_cni_network_needs_no_permission_for_policies_unless_a_flag_overrides_it() {
        let answer = |uri: Uri, review: String| async move {
            let journal = r#"{"version":1,"framework":"f","generation":1,"runs":[],"pod_network":"cni"}"#;
            Json(match uri.path() {
                "/api/v1/namespaces/n/configmaps/f" => json!({"data": {"journal.json": journal}}),
                "/api/v1/namespaces" => json!({"metadata": {}, "items": [{}]}),
                _ => json!({"spec": {}, "status": {"allowed": !review.contains("networkpolicies")}}),
            })
        };
        let client = serve(axum::Router::new().fallback(answer)).await;
        for (pod_network, is_missing) in [(None, false), (Some(PodNetworkMode::Mesolet), true)] {
            let pods = mesolet_config::NetworkOptions { pod_network, ..<_>::default() };
            let features = NetworkFeatures::new(&pods, &Default::default(), true);
            let missing = missing_permissions(&client, "n", "f", features).await.unwrap();
            assert_eq!(!missing.is_empty(), is_missing, "{missing:?}");
        }
    }
}

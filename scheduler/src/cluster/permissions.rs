//! Checks at startup that RBAC grants the scheduler every permission that it will need, and creates the
//! ClusterRoleBinding for the nodes' kube-proxy if that is missing.

use std::time::{Duration, Instant};

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use k8s_openapi::api::authorization::v1::{SubjectAccessReview, SubjectAccessReviewSpec};
use k8s_openapi::api::rbac::v1::{ClusterRoleBinding, RoleRef, Subject};
use kube::api::{GetParams, ObjectMeta, PostParams};
use kube::{Api, Client};
use mesolet_daemon::Backoff;
use mesolet_kubeapi::{FORBIDDEN_GRACE, explain, is_credential_failure, status_code};

use super::identity;
use crate::Error;
use crate::log::LastWarning;

/// As in `deploy/rbac.yaml`.
const PROXIER_BINDING: &str = "mesolet-node-proxier";

#[derive(Clone, Copy)]
enum Scope {
    ClusterWide,
    Namespace(&'static str),
    /// The scheduler's own ConfigMap, or its Lease.
    OwnObject,
    OwnNamespace,
}

/// Group, resource, verbs. `deploy/rbac.yaml` grants these.
const REQUIRED: &[(&str, &str, &[&str], Scope)] = &[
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
];

/// Waits for an API server that is not up yet, but not for one that refuses the credentials.
pub(super) async fn check(
    client: &Client,
    namespace: &str,
    config_map: &str,
    needs_kube_proxy_permissions: bool,
) -> Result<(), Error> {
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
    let (mut log, mut was_ready, mut denied_since) = (LastWarning::default(), false, None);
    loop {
        let checked = async {
            if needs_kube_proxy_permissions {
                grant_proxy_rights(client).await?;
            }
            missing_permissions(client, namespace, config_map, needs_kube_proxy_permissions).await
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

async fn is_ready(client: &Client) -> bool {
    let Ok(request) = kube::core::Request::new("").get("readyz", &GetParams::default()) else { return false };
    client.request_text(request).await.is_ok()
}

/// With an administrator's kubeconfig nobody applies `deploy/rbac.yaml`, so the scheduler creates the nodes' binding
/// itself if it is allowed to.
async fn grant_proxy_rights(client: &Client) -> kube::Result<()> {
    if missing_node_permission(client).await?.is_none() {
        return Ok(());
    }
    match create_proxier_binding(client, false).await {
        Ok(_) => tracing::info!("created the ClusterRoleBinding {PROXIER_BINDING}, so that nodes can run kube-proxy"),
        Err(error) if status_code(&error) == Some(409) => {}
        Err(error) if status_code(&error) == Some(403) => return Ok(()),
        Err(error) => return Err(error),
    }
    // The authorizer learns of a binding through a watch.
    let start = Instant::now();
    while missing_node_permission(client).await?.is_some() && start.elapsed() < Duration::from_secs(10) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

async fn create_proxier_binding(client: &Client, dry_run: bool) -> kube::Result<ClusterRoleBinding> {
    let (group, role) = ("rbac.authorization.k8s.io".to_owned(), "system:node-proxier".to_owned());
    let nodes = Subject { kind: "Group".to_owned(), name: "system:nodes".to_owned(), ..Subject::default() };
    let binding = ClusterRoleBinding {
        metadata: ObjectMeta { name: Some(PROXIER_BINDING.to_owned()), ..ObjectMeta::default() },
        role_ref: RoleRef { api_group: group, kind: "ClusterRole".to_owned(), name: role },
        subjects: Some(vec![nodes]),
    };
    Api::all(client.clone()).create(&PostParams { dry_run, ..PostParams::default() }, &binding).await
}

/// The permissions that a scheduler needs and the client's user lacks. With `needs_kube_proxy_permissions` it also
/// checks that nodes have the permissions of kube-proxy, or that this user could grant them. It changes nothing.
pub async fn missing_permissions(
    client: &Client,
    namespace: &str,
    framework: &str,
    needs_kube_proxy_permissions: bool,
) -> kube::Result<Vec<String>> {
    let own = (namespace, framework);
    let approval = |signer: &str| ResourceAttributes {
        name: Some(signer.to_owned()),
        ..attributes("certificates.k8s.io", "signers", "approve", Scope::ClusterWide, own)
    };
    // Check the wildcard first: it lets the user approve both signers, but an access review of either would fail.
    let lacks_wildcard = denied_action(client, approval("kubernetes.io/*")).await?.is_some();
    let required = REQUIRED.iter().flat_map(|(group, resource, verbs, scope)| {
        verbs.iter().map(move |verb| attributes(group, resource, verb, *scope, own))
    });
    let approvals = identity::SIGNERS.into_iter().filter(|_| lacks_wildcard).map(approval);
    let actions = Vec::from_iter(required.chain(approvals));
    let missing = try_join_all(actions.into_iter().map(|action| denied_action(client, action))).await?;
    let mut for_nodes = if needs_kube_proxy_permissions { missing_node_permission(client).await? } else { None };
    if for_nodes.is_some() {
        match create_proxier_binding(client, true).await {
            Ok(_) => for_nodes = None,
            Err(error) if matches!(status_code(&error), Some(403 | 409)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(missing.into_iter().flatten().chain(for_nodes).collect())
}

/// kube-proxy and the watch of routes use their node's credentials. An executor that is upgraded before nodes have
/// these permissions would stop following Services.
async fn missing_node_permission(client: &Client) -> kube::Result<Option<String>> {
    let anywhere = |group, resource, verb| attributes(group, resource, verb, Scope::ClusterWide, ("", ""));
    let create_reviews = anywhere("authorization.k8s.io", "subjectaccessreviews", "create");
    if let Some(missing) = denied_action(client, create_reviews).await? {
        return Ok(Some(missing));
    }
    for (group, resource) in [("", "nodes"), ("discovery.k8s.io", "endpointslices")] {
        let spec = SubjectAccessReviewSpec {
            user: Some("system:node:mesolet".to_owned()),
            groups: Some(vec!["system:nodes".to_owned()]),
            resource_attributes: Some(anywhere(group, resource, "watch")),
            ..SubjectAccessReviewSpec::default()
        };
        let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
        let answer = Api::all(client.clone()).create(&PostParams::default(), &review).await?;
        if !answer.status.is_some_and(|status| status.allowed) {
            return Ok(Some(format!("run kube-proxy, since the group system:nodes may not watch {resource}")));
        }
    }
    Ok(None)
}

/// `own` is the namespace and name of the scheduler's ConfigMap and Lease.
fn attributes(group: &str, resource: &str, verb: &str, scope: Scope, own: (&str, &str)) -> ResourceAttributes {
    let (resource, subresource) = resource.split_once('/').map_or((resource, None), |(main, sub)| (main, Some(sub)));
    let (namespace, name) = match scope {
        Scope::ClusterWide => (None, None),
        Scope::Namespace(namespace) => (Some(namespace), None),
        Scope::OwnObject => (Some(own.0), Some(own.1)),
        Scope::OwnNamespace => (Some(own.0), None),
    };
    let [group, resource, subresource, verb, namespace, name] =
        [Some(group), Some(resource), subresource, Some(verb), namespace, name].map(|text| text.map(str::to_owned));
    ResourceAttributes { group, resource, subresource, verb, namespace, name, ..ResourceAttributes::default() }
}

/// If the action is not allowed, describes it, as in `patch pods/status`.
async fn denied_action(client: &Client, action: ResourceAttributes) -> kube::Result<Option<String>> {
    let ResourceAttributes { verb, resource, subresource, name, namespace, .. } = &action;
    let parts = [("", verb), (" ", resource), ("/", subresource), (" ", name), (" in ", namespace)];
    let description = parts.iter().filter_map(|(prefix, text)| Some(format!("{prefix}{}", text.as_ref()?))).collect();
    let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(action), non_resource_attributes: None };
    let review = SelfSubjectAccessReview { spec, ..SelfSubjectAccessReview::default() };
    let answer = Api::all(client.clone()).create(&PostParams::default(), &review).await?;
    Ok((!answer.status.is_some_and(|status| status.allowed)).then_some(description))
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

    /// The API server answers 403 until it has been asked twice whether it is ready.
    async fn check_while_starting(allowed: bool) -> Result<(), Error> {
        let asked = Arc::new(AtomicUsize::new(0));
        let answer = move |uri: Uri| async move {
            match asked.fetch_add(usize::from(uri.path() == "/readyz"), Ordering::Relaxed) {
                ..2 => (StatusCode::FORBIDDEN, Json(json!({"kind": "Status", "status": "Failure", "code": 403}))),
                _ => (StatusCode::OK, Json(json!({"spec": {}, "status": {"allowed": allowed}}))),
            }
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        mesolet_daemon::tls::install_provider();
        check(&Connection::new(config).unwrap().client(Rate::UNLIMITED), "n", "f", false).await
    }

    #[tokio::test]
    async fn only_a_ready_api_servers_denial_is_final() {
        check_while_starting(true).await.unwrap();
        assert!(matches!(check_while_starting(false).await, Err(Error::MissingPermissions(_))));
    }
}

//! Checks at the start that the API server lets the scheduler do all that it will have to.

use std::time::{Duration, Instant};

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec, SubjectAccessReview,
    SubjectAccessReviewSpec,
};
use k8s_openapi::api::rbac::v1::{ClusterRoleBinding, RoleRef, Subject};
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use mesolet_daemon::Backoff;
use mesolet_kubeapi::{explain, status_code};

use super::identity;
use crate::Error;

/// As in `deploy/rbac.yaml`.
const PROXIER_BINDING: &str = "mesolet-node-proxier";

#[derive(Clone, Copy)]
enum Scope {
    Everywhere,
    In(&'static str),
    /// The scheduler's own ConfigMap, or its Lease.
    Own,
    OwnNamespace,
}

/// Group, resource, verbs. `deploy/rbac.yaml` grants these.
const NEEDS: &[(&str, &str, &[&str], Scope)] = &[
    ("", "pods", &["list", "watch", "patch", "delete"], Scope::Everywhere),
    ("", "pods/binding", &["create"], Scope::Everywhere),
    ("", "pods/status", &["patch"], Scope::Everywhere),
    ("", "nodes", &["list", "watch", "create", "patch", "delete"], Scope::Everywhere),
    ("", "nodes/status", &["patch"], Scope::Everywhere),
    ("", "events", &["create", "patch"], Scope::Everywhere),
    ("", "namespaces", &["list", "watch"], Scope::Everywhere),
    ("", "persistentvolumes", &["list", "watch", "update"], Scope::Everywhere),
    ("", "persistentvolumeclaims", &["list", "watch", "update"], Scope::Everywhere),
    ("certificates.k8s.io", "certificatesigningrequests", &["create", "list", "watch"], Scope::Everywhere),
    ("certificates.k8s.io", "certificatesigningrequests/approval", &["patch"], Scope::Everywhere),
    ("storage.k8s.io", "storageclasses", &["list", "watch"], Scope::Everywhere),
    ("policy", "poddisruptionbudgets", &["list", "watch"], Scope::Everywhere),
    ("coordination.k8s.io", "leases", &["create", "patch"], Scope::In("kube-node-lease")),
    ("", "pods/eviction", &["create"], Scope::Everywhere),
    ("coordination.k8s.io", "leases", &["get", "update"], Scope::Own),
    ("coordination.k8s.io", "leases", &["create"], Scope::OwnNamespace),
    ("", "configmaps", &["get", "update"], Scope::Own),
    ("", "configmaps", &["create"], Scope::OwnNamespace),
];

/// Waits for an API server that is not up yet, but not for one that refuses the credentials.
pub(super) async fn check(client: &Client, namespace: &str, config_map: &str, proxy_rights: bool) -> Result<(), Error> {
    let (mut backoff, mut said) = (Backoff::new(Duration::from_millis(100), Duration::from_secs(5)), String::new());
    loop {
        let checked = async {
            if proxy_rights {
                grant_proxy_rights(client).await?;
            }
            lacking_permissions(client, namespace, config_map, proxy_rights).await
        };
        let error = match checked.await {
            Ok(lacking) => {
                return if lacking.is_empty() { Ok(()) } else { Err(Error::Forbidden(lacking.join(", "))) };
            }
            Err(error) => error,
        };
        let cause = explain(&error);
        match status_code(&error) {
            Some(401) => {
                return Err(Error::Api(format!("{cause}; its credentials are unknown there, or have expired")));
            }
            Some(400..=403) => return Err(Error::Api(cause)),
            None if cause.to_lowercase().contains("certificate") => return Err(Error::Api(cause)),
            _ if cause == said => {}
            _ => {
                tracing::warn!("waiting for the API server: {cause}");
                said = cause;
            }
        }
        tokio::time::sleep(backoff.next_jittered()).await;
    }
}

/// An administrator's kubeconfig needs no `deploy/rbac.yaml`, so the binding for nodes is made here if it may be.
async fn grant_proxy_rights(client: &Client) -> kube::Result<()> {
    if nodes_lack(client).await?.is_none() {
        return Ok(());
    }
    match create_proxier_binding(client, PostParams::default()).await? {
        Creation::Created => {
            tracing::info!("created the ClusterRoleBinding {PROXIER_BINDING}, so that nodes can run kube-proxy");
        }
        Creation::AlreadyExists => {}
        Creation::Forbidden => return Ok(()),
    }
    // The authorizer learns of a binding through a watch.
    let start = Instant::now();
    while nodes_lack(client).await?.is_some() && start.elapsed() < Duration::from_secs(10) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

#[derive(PartialEq)]
enum Creation {
    Created,
    AlreadyExists,
    Forbidden,
}

async fn create_proxier_binding(client: &Client, params: PostParams) -> kube::Result<Creation> {
    let (group, role) = ("rbac.authorization.k8s.io".to_owned(), "system:node-proxier".to_owned());
    let nodes = Subject { kind: "Group".to_owned(), name: "system:nodes".to_owned(), ..Subject::default() };
    let binding = ClusterRoleBinding {
        metadata: ObjectMeta { name: Some(PROXIER_BINDING.to_owned()), ..ObjectMeta::default() },
        role_ref: RoleRef { api_group: group, kind: "ClusterRole".to_owned(), name: role },
        subjects: Some(vec![nodes]),
    };
    match Api::all(client.clone()).create(&params, &binding).await {
        Ok(_) => Ok(Creation::Created),
        Err(error) if status_code(&error) == Some(409) => Ok(Creation::AlreadyExists),
        Err(error) if status_code(&error) == Some(403) => Ok(Creation::Forbidden),
        Err(error) => Err(error),
    }
}

/// What the client's user may not do, of all that a scheduler does. With `proxy_rights` it also makes sure
/// that nodes have the rights of kube-proxy, or that this user could grant them. It changes nothing.
pub async fn lacking_permissions(
    client: &Client,
    namespace: &str,
    framework: &str,
    proxy_rights: bool,
) -> kube::Result<Vec<String>> {
    let own = (namespace, framework);
    let approval = |signer: &str| ResourceAttributes {
        name: Some(signer.to_owned()),
        ..attributes("certificates.k8s.io", "signers", "approve", Scope::Everywhere, own)
    };
    // The API server also takes a rule for a whole domain of signers, which a review of one signer does not match.
    let by_name = lacks(client, approval("kubernetes.io/*")).await?.is_some();
    let needs = NEEDS.iter().flat_map(|(group, resource, verbs, scope)| {
        verbs.iter().map(move |verb| attributes(group, resource, verb, *scope, own))
    });
    let approvals = identity::SIGNERS.into_iter().filter(|_| by_name).map(approval);
    let asked = Vec::from_iter(needs.chain(approvals));
    let lacking = try_join_all(asked.into_iter().map(|asked| lacks(client, asked))).await?;
    let mut for_nodes = if proxy_rights { nodes_lack(client).await? } else { None };
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    if for_nodes.is_some() && create_proxier_binding(client, dry_run).await? == Creation::Created {
        for_nodes = None;
    }
    Ok(lacking.into_iter().flatten().chain(for_nodes).collect())
}

/// kube-proxy and the watch of routes work as their node. An executor that is upgraded before nodes have these rights
/// would stop following Services.
async fn nodes_lack(client: &Client) -> kube::Result<Option<String>> {
    let anywhere = |group, resource, verb| attributes(group, resource, verb, Scope::Everywhere, ("", ""));
    if let Some(lacking) = lacks(client, anywhere("authorization.k8s.io", "subjectaccessreviews", "create")).await? {
        return Ok(Some(lacking));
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

fn attributes(group: &str, resource: &str, verb: &str, scope: Scope, own: (&str, &str)) -> ResourceAttributes {
    let (resource, subresource) = resource.split_once('/').map_or((resource, None), |(main, sub)| (main, Some(sub)));
    let (namespace, name) = match scope {
        Scope::Everywhere => (None, None),
        Scope::In(namespace) => (Some(namespace), None),
        Scope::Own => (Some(own.0), Some(own.1)),
        Scope::OwnNamespace => (Some(own.0), None),
    };
    let [group, resource, subresource, verb, namespace, name] =
        [Some(group), Some(resource), subresource, Some(verb), namespace, name].map(|text| text.map(str::to_owned));
    ResourceAttributes { group, resource, subresource, verb, namespace, name, ..ResourceAttributes::default() }
}

/// As in `patch pods/status`, if that is not allowed.
async fn lacks(client: &Client, asked: ResourceAttributes) -> kube::Result<Option<String>> {
    let part =
        |prefix: &str, text: &Option<String>| text.as_ref().map(|text| format!("{prefix}{text}")).unwrap_or_default();
    let words = [
        ("", &asked.verb),
        (" ", &asked.resource),
        ("/", &asked.subresource),
        (" ", &asked.name),
        (" in ", &asked.namespace),
    ];
    let words = words.map(|(prefix, text)| part(prefix, text)).concat();
    let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(asked), non_resource_attributes: None };
    let review = SelfSubjectAccessReview { spec, ..SelfSubjectAccessReview::default() };
    let answer = Api::all(client.clone()).create(&PostParams::default(), &review).await?;
    Ok((!answer.status.is_some_and(|status| status.allowed)).then_some(words))
}

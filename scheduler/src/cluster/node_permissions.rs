//! What nodes may read beyond what the Node authorizer allows, and the namespace that they read the network from.
//!
//! With an administrator's kubeconfig nobody applies `deploy/rbac.yaml`, so the scheduler creates these objects itself
//! if it is allowed to. They have the names and the contents that they have in that file.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject};
use kube::api::{ListParams, ObjectMeta, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use mesolet_kubeapi::status_code;
use mesolet_network::policy::NAMESPACE;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::access_review::{NODES_GROUP, action, denied, denied_to_nodes};
use crate::network_features::{NetworkFeatures, PolicyEnforcement};

const VERBS: [&str; 2] = ["list", "watch"];
/// The authorizer learns of a binding through a watch.
const AUTHORIZER_TIMEOUT: Duration = Duration::from_secs(10);

/// A binding that lets nodes list and watch some resources.
struct Grant {
    name: &'static str,
    /// A role that Kubernetes provides. Without one, there is a role with the binding's name.
    builtin_role: Option<&'static str>,
    namespace: Option<&'static str>,
    /// Group and resource.
    resources: &'static [(&'static str, &'static str)],
    /// Completes "the scheduler may not".
    purpose: &'static str,
}

/// kube-proxy and the watch of routes use their node's credentials. An executor that is upgraded before nodes have
/// these permissions would stop following Services.
const PROXIER: Grant = Grant {
    name: "mesolet-node-proxier",
    builtin_role: Some("system:node-proxier"),
    namespace: None,
    resources: &[("", "nodes"), ("discovery.k8s.io", "endpointslices")],
    purpose: "run kube-proxy",
};
const CONFIG_MAPS: Grant = Grant {
    name: "mesolet-node-configmaps",
    builtin_role: None,
    namespace: Some(NAMESPACE),
    resources: &[("", "configmaps")],
    purpose: "tell nodes about the network",
};
const NAMESPACES: Grant = Grant {
    name: "mesolet-node-namespaces",
    builtin_role: None,
    namespace: None,
    resources: &[("", "namespaces")],
    purpose: "close Mesos to pods",
};
const POLICIES: Grant = Grant {
    name: "mesolet-node-networkpolicies",
    builtin_role: None,
    namespace: None,
    resources: &[("networking.k8s.io", "networkpolicies")],
    purpose: "enforce NetworkPolicies",
};

fn grants(features: NetworkFeatures) -> impl Iterator<Item = &'static Grant> {
    let proxier = features.needs_kube_proxy_permissions.then_some(&PROXIER);
    let policies = (features.policy == PolicyEnforcement::Enforced).then_some(&POLICIES);
    [proxier, Some(&CONFIG_MAPS), Some(&NAMESPACES), policies].into_iter().flatten()
}

/// Creates the namespace and the bindings that are missing, as far as the client's user may.
pub(super) async fn grant(client: &Client, features: NetworkFeatures) -> kube::Result<()> {
    if namespace(client).await? == NamespaceState::Missing {
        create_namespace(client, false).await?;
    }
    if cannot_review(client).await?.is_some() {
        return Ok(());
    }
    let mut created = Vec::new();
    for grant in grants(features) {
        if grant.denial(client).await?.is_some() && grant.create(client, false).await? {
            created.push(grant);
        }
    }
    let start = Instant::now();
    for grant in created {
        while grant.denial(client).await?.is_some() && start.elapsed() < AUTHORIZER_TIMEOUT {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
    Ok(())
}

/// What is missing and [`grant`] could not create. Each completes "the scheduler may not". It changes nothing.
pub(super) async fn missing(client: &Client, features: NetworkFeatures) -> kube::Result<Vec<String>> {
    let absence = match namespace(client).await? {
        NamespaceState::Missing if !create_namespace(client, true).await? => Some("does not exist"),
        NamespaceState::Terminating => Some("is being deleted"),
        _ => None,
    };
    let mut missing = Vec::from_iter(
        absence.map(|state| format!("{}, since the namespace {NAMESPACE} {state}", CONFIG_MAPS.purpose)),
    );
    if let Some(review) = cannot_review(client).await? {
        missing.push(review);
        return Ok(missing);
    }
    for grant in grants(features).filter(|grant| grant.namespace.is_none() || absence.is_none()) {
        if let Some(denial) = grant.denial(client).await?
            && !grant.create(client, true).await?
        {
            missing.push(format!("{}, since the group {NODES_GROUP} may not {denial}", grant.purpose));
        }
    }
    Ok(missing)
}

async fn cannot_review(client: &Client) -> kube::Result<Option<String>> {
    denied(client, action("authorization.k8s.io", "subjectaccessreviews", "create", None)).await
}

impl Grant {
    /// The first of its actions that nodes may not take. Watches come first, as what a node does most.
    async fn denial(&self, client: &Client) -> kube::Result<Option<String>> {
        let actions = VERBS.iter().rev().flat_map(|verb| {
            self.resources.iter().map(move |(group, resource)| action(group, resource, verb, self.namespace))
        });
        let reviews = Vec::from_iter(actions.map(|action| denied_to_nodes(client, action)));
        Ok(try_join_all(reviews).await?.into_iter().flatten().next())
    }

    /// Whether the role or the binding was created.
    async fn create(&self, client: &Client, dry_run: bool) -> kube::Result<bool> {
        let metadata = || ObjectMeta { name: Some(self.name.to_owned()), ..ObjectMeta::default() };
        let rule = |(group, resource): &(&str, &str)| PolicyRule {
            api_groups: Some(vec![group.to_string()]),
            resources: Some(vec![resource.to_string()]),
            verbs: VERBS.map(str::to_owned).into(),
            ..PolicyRule::default()
        };
        let rules = Some(self.resources.iter().map(rule).collect());
        let subjects = Some(vec![Subject { kind: "Group".to_owned(), name: NODES_GROUP.to_owned(), ..<_>::default() }]);
        let role_ref = RoleRef {
            api_group: "rbac.authorization.k8s.io".to_owned(),
            kind: if self.namespace.is_some() { "Role" } else { "ClusterRole" }.to_owned(),
            name: self.builtin_role.unwrap_or(self.name).to_owned(),
        };
        let (role, binding) = if let Some(namespace) = self.namespace {
            let role = Role { metadata: metadata(), rules };
            let binding = RoleBinding { metadata: metadata(), role_ref, subjects };
            (
                create(Api::namespaced(client.clone(), namespace), role, dry_run).await?,
                create(Api::namespaced(client.clone(), namespace), binding, dry_run).await?,
            )
        } else {
            let role = ClusterRole { metadata: metadata(), rules, aggregation_rule: None };
            let binding = ClusterRoleBinding { metadata: metadata(), role_ref, subjects };
            (
                self.builtin_role.is_none() && create(Api::all(client.clone()), role, dry_run).await?,
                create(Api::all(client.clone()), binding, dry_run).await?,
            )
        };
        Ok(role || binding)
    }
}

#[derive(PartialEq)]
enum NamespaceState {
    Active,
    Terminating,
    Missing,
    /// The user may not list namespaces, which is reported as a missing permission.
    Unknown,
}

async fn namespace(client: &Client) -> kube::Result<NamespaceState> {
    let by_name = ListParams::default().fields(&format!("metadata.name={NAMESPACE}"));
    Ok(match Api::<Namespace>::all(client.clone()).list(&by_name).await.map(|mut list| list.items.pop()) {
        Ok(Some(found)) if found.metadata.deletion_timestamp.is_some() => NamespaceState::Terminating,
        Ok(Some(_)) => NamespaceState::Active,
        Ok(None) => NamespaceState::Missing,
        Err(error) if status_code(&error) == Some(403) => NamespaceState::Unknown,
        Err(error) => return Err(error),
    })
}

async fn create_namespace(client: &Client, dry_run: bool) -> kube::Result<bool> {
    let metadata = ObjectMeta { name: Some(NAMESPACE.to_owned()), ..ObjectMeta::default() };
    create(Api::all(client.clone()), Namespace { metadata, ..Namespace::default() }, dry_run).await
}

/// False if the object exists, or the user may not create it.
async fn create<K>(api: Api<K>, object: K, dry_run: bool) -> kube::Result<bool>
where
    K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
{
    match api.create(&PostParams { dry_run, ..PostParams::default() }, &object).await {
        Ok(_) if dry_run => Ok(true),
        Ok(_) => {
            tracing::info!("created the {} {}, which nodes need", K::kind(&()), object.name_any());
            Ok(true)
        }
        // The request was authorized, and its namespace or role is only missing because that too was a dry run.
        Err(error) if status_code(&error) == Some(404) => Ok(dry_run),
        Err(error) if matches!(status_code(&error), Some(403 | 409)) => Ok(false),
        Err(error) => Err(error),
    }
}

//! Asks the API server what the scheduler, or a node, may do.

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use k8s_openapi::api::authorization::v1::{SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};

pub(super) const NODES_GROUP: &str = "system:nodes";

/// `resource` may include a subresource, as in `pods/status`.
pub(super) fn action(group: &str, resource: &str, verb: &str, namespace: Option<&str>) -> ResourceAttributes {
    let (resource, subresource) = resource.split_once('/').map_or((resource, None), |(main, sub)| (main, Some(sub)));
    let [group, resource, subresource, verb, namespace] =
        [Some(group), Some(resource), subresource, Some(verb), namespace].map(|text| text.map(str::to_owned));
    ResourceAttributes { group, resource, subresource, verb, namespace, ..ResourceAttributes::default() }
}

/// If the client's user may not take the action, describes it, as in `patch pods/status`.
pub(super) async fn denied(client: &Client, action: ResourceAttributes) -> kube::Result<Option<String>> {
    let description = describe(&action);
    let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(action), non_resource_attributes: None };
    let review = SelfSubjectAccessReview { spec, ..SelfSubjectAccessReview::default() };
    let answer = Api::all(client.clone()).create(&PostParams::default(), &review).await?;
    Ok((!answer.status.is_some_and(|status| status.allowed)).then_some(description))
}

/// As [`denied`], for any node.
pub(super) async fn denied_to_nodes(client: &Client, action: ResourceAttributes) -> kube::Result<Option<String>> {
    let description = describe(&action);
    let spec = SubjectAccessReviewSpec {
        user: Some("system:node:mesolet".to_owned()),
        groups: Some(vec![NODES_GROUP.to_owned()]),
        resource_attributes: Some(action),
        ..SubjectAccessReviewSpec::default()
    };
    let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
    let answer = Api::all(client.clone()).create(&PostParams::default(), &review).await?;
    Ok((!answer.status.is_some_and(|status| status.allowed)).then_some(description))
}

fn describe(ResourceAttributes { verb, resource, subresource, name, namespace, .. }: &ResourceAttributes) -> String {
    let parts = [("", verb), (" ", resource), ("/", subresource), (" ", name), (" in ", namespace)];
    parts.iter().filter_map(|(prefix, text)| Some(format!("{prefix}{}", text.as_ref()?))).collect()
}

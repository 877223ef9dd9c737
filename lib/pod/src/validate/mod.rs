//! The rules by which the API server of Kubernetes 1.34 accepts a pod, with the feature gates of the fields that
//! mesolet supports turned on.
//!
//! Fields that mesolet always refuses, such as cloud disks, are checked only for their types and required subfields.
//! `serviceAccountName` is not checked: with no API server it names nothing, and published manifests often leave a
//! placeholder there.

mod container;
mod downward;
mod metadata;
mod placement;
mod resources;
mod security;
pub(crate) mod syntax;
#[cfg(test)]
mod tests;
mod volumes;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::node::v1::RuntimeClass;

pub(crate) use self::metadata::{config_map, secret};
use self::syntax::{DNS_LABEL, DNS_SUBDOMAIN, IP_ADDRESS, QUALIFIED_NAME, SEARCH_DOMAIN};
use crate::field::{Check, Field, collect_problems};
use crate::{FieldPath, Problem, Problems, ReferencedObjects, apply_defaults};

/// Validates the pod as it would be with its defaults applied. The names of a valid pod, of its containers and of its
/// volumes are safe as components of a path.
pub fn validate(pod: &Pod) -> Result<(), Problems> {
    let mut pod = pod.clone();
    apply_defaults(&mut pod);
    into_result(collect_problems(&pod, |pod| {
        metadata::check(&pod.get("metadata"));
        security::check_annotations(pod);
        spec(&pod.get("spec"));
    }))
}

/// The keys of valid objects are safe as file names.
pub fn validate_referenced_objects(objects: &ReferencedObjects) -> Result<(), Problems> {
    let config_maps = objects.config_maps.iter().map(config_map).enumerate().map(|each| ("configMaps", each));
    let secrets = objects.secrets.iter().map(secret).enumerate().map(|each| ("secrets", each));
    let problems = config_maps.chain(secrets).flat_map(|(list, (index, problems))| {
        let object = FieldPath::of(&[list]).index(index);
        problems.into_iter().map(move |problem| Problem { path: object.join(problem.path.segments()), ..problem })
    });
    into_result(problems.collect())
}

/// Its overhead and scheduling are checked as part of each pod that gets them.
pub(crate) fn runtime_class(class: &RuntimeClass) -> Vec<Problem> {
    collect_problems(class, |class| {
        class.get("metadata").required("name").must_be(&DNS_SUBDOMAIN);
        class.required("handler").must_be(&DNS_LABEL);
    })
}

fn into_result(problems: Vec<Problem>) -> Result<(), Problems> {
    if problems.is_empty() { Ok(()) } else { Err(Problems(problems)) }
}

fn spec(spec: &Field) {
    volumes::check(spec);
    container::check_all(spec);
    resources::check_pod(spec);
    security::check_pod(spec);
    placement::check(spec);
    hostname_and_dns(spec);
    spec.get("restartPolicy").one_of(&["Always", "OnFailure", "Never"]);
    spec.get("activeDeadlineSeconds").within(1..=i32::MAX.into());
    spec.get("runtimeClassName").must_be(&DNS_SUBDOMAIN);
    spec.each("readinessGates").for_each(|gate| gate.get("conditionType").must_be(&QUALIFIED_NAME));
    if let Some(os) = spec.present("os") {
        os.required("name").one_of(&["linux", "windows"]);
    }
}

fn hostname_and_dns(spec: &Field) {
    spec.get("hostname").must_be(&DNS_LABEL);
    spec.get("subdomain").must_be(&DNS_LABEL);
    if let Some(name) = spec.present("hostnameOverride") {
        name.must_be(&DNS_SUBDOMAIN);
        name.fail_if(name.text().len() > 64, "may have at most 64 characters");
        for other in ["setHostnameAsFQDN", "hostNetwork"].into_iter().filter(|other| spec.get(other).is_true()) {
            name.fail(format!("may not be set when {other} is true"));
        }
    }
    for alias in spec.each("hostAliases") {
        alias.get("ip").must_be(&IP_ADDRESS);
        alias.each("hostnames").for_each(|name| name.must_be(&DNS_SUBDOMAIN));
    }

    let (policy, config) = (spec.get("dnsPolicy"), spec.get("dnsConfig"));
    policy.one_of(&["ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"]);
    let (servers, searches) = (config.get("nameservers"), config.get("searches"));
    servers.fail_if(policy.text() == "None" && servers.is_empty(), "is required when dnsPolicy is None");
    servers.fail_if(servers.items().count() > 3, "may have at most 3 addresses");
    servers.items().for_each(|server| server.must_be(&IP_ADDRESS));
    let line: Vec<_> = searches.items().map(|domain| domain.text()).collect();
    let is_too_long = line.len() > 32 || line.join(" ").len() > 2048;
    searches.fail_if(is_too_long, "may have at most 32 domains, of 2048 characters in all");
    searches.items().for_each(|domain| domain.must_be(&SEARCH_DOMAIN));
    for option in config.each("options") {
        option.required("name");
    }
}

fn all_containers<'a>(spec: &Field<'a>) -> impl Iterator<Item = Field<'a>> + use<'a> {
    spec.each("containers").chain(spec.each("initContainers")).chain(spec.each("ephemeralContainers"))
}

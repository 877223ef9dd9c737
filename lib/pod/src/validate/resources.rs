//! Requests, limits and claims.

use std::collections::{BTreeMap, BTreeSet};

use super::syntax::{DNS_LABEL, DNS_SUBDOMAIN, QUALIFIED_NAME};
use crate::Quantity;
use crate::field::{Check, Field};
use crate::problem::{nearest, quoted};
use crate::requests::{CPU, EPHEMERAL_STORAGE, MEMORY, peak_of};

const STANDARD: [&str; 3] = [CPU, MEMORY, EPHEMERAL_STORAGE];
const HUGE_PAGES: &str = "hugepages-";

pub(super) fn check_pod(spec: &Field) {
    amounts(&spec.get("overhead"));
    spec.get("resourceClaims").unique_by("name");
    for claim in spec.each("resourceClaims") {
        claim.required("name").must_be(&DNS_LABEL);
        claim.exactly_one_of(&["resourceClaimName", "resourceClaimTemplateName"]);
        claim.get("resourceClaimName").must_be(&DNS_SUBDOMAIN);
        claim.get("resourceClaimTemplateName").must_be(&DNS_SUBDOMAIN);
    }

    let Some(pod_level) = spec.present("resources") else { return };
    pod_level.forbid("claims", "for the pod as a whole");
    for (name, field) in pod_level.get("requests").entries().chain(pod_level.get("limits").entries()) {
        let is_allowed = name == CPU || name == MEMORY || name.starts_with(HUGE_PAGES);
        field.fail_if(!is_allowed, "may not be set for the pod as a whole; only cpu, memory and huge pages may");
    }
    requirements(&pod_level);
    for name in [CPU, MEMORY] {
        let amount = |resources: &Field, list| resources.get(list).get(name).text().parse::<Quantity>().ok();
        let requested = |container: &Field| amount(&container.get("resources"), "requests").unwrap_or_default();
        let is_sidecar = |container: &Field| container.get("restartPolicy").text() == "Always";
        let init = spec.each("initContainers").map(|container| (requested(&container), is_sidecar(&container)));
        let total = peak_of(init, spec.each("containers").map(|container| requested(&container)).sum());
        if amount(&pod_level, "requests").is_some_and(|request| request < total) {
            pod_level.get("requests").get(name).fail(format!("must be at least what the containers request, {total}"));
        }
        let Some(limit) = amount(&pod_level, "limits") else { continue };
        for resources in spec.each("containers").map(|container| container.get("resources")) {
            if amount(&resources, "limits").is_some_and(|inner| inner > limit) {
                resources.get("limits").get(name).fail(format!("may not be above the pod's limit, {limit}"));
            }
        }
    }
}

pub(super) fn check_container(container: &Field, spec: &Field) {
    let resources = container.get("resources");
    requirements(&resources);
    let mut claimed = BTreeSet::new();
    for claim in resources.each("claims") {
        let Some(name) = claim.required("name") else { continue };
        claim.fail_if(!claimed.insert((name.text(), claim.get("request").text())), "repeats an earlier claim");
        let is_declared = spec.each("resourceClaims").any(|declared| declared.get("name").text() == name.text());
        name.fail_if(!is_declared, "must name one of the pod's resourceClaims");
        claim.non_empty("request").must_be(&DNS_LABEL);
    }
    container.get("resizePolicy").unique_by("resourceName");
    for policy in container.each("resizePolicy") {
        policy.required("resourceName").one_of(&[CPU, MEMORY]);
        let never_restarts = spec.get("restartPolicy").text() == "Never";
        let allowed: &[&str] = if never_restarts { &["NotRequired"] } else { &["NotRequired", "RestartContainer"] };
        policy.required("restartPolicy").one_of(allowed);
    }
}

fn requirements(resources: &Field) {
    let limits = amounts(&resources.get("limits"));
    // A request that repeats its limit may have been copied from it, and would only repeat its problems.
    let is_copy = |name: &str, field: &Field| resources.get("limits").value[name] == *field.value;
    for (name, field) in resources.get("requests").entries().filter(|(name, field)| !is_copy(name, field)) {
        let Some(request) = amount(name, &field) else { continue };
        let is_exclusive = is_extended(name) || name.starts_with(HUGE_PAGES);
        match limits.get(name) {
            Some(limit) if request > *limit => field.fail(format!("{request} is above the limit, {limit}")),
            limit if is_exclusive && limit != Some(&request) => {
                field.fail("needs an equal limit, because this resource cannot be overcommitted");
            }
            _ => {}
        }
    }
    let names = || resources.get("requests").entries().map(|(name, _)| name);
    if names().any(|name| name.starts_with(HUGE_PAGES)) && !names().any(|name| name == CPU || name == MEMORY) {
        resources.fail("huge pages need a request or limit for cpu or memory too");
    }
}

fn amounts<'a>(list: &Field<'a>) -> BTreeMap<&'a str, Quantity> {
    list.entries().filter_map(|(name, field)| Some((name, amount(name, &field)?))).collect()
}

fn amount(name: &str, field: &Field) -> Option<Quantity> {
    if name.contains('/') {
        field.check_text(name, &QUALIFIED_NAME);
        field.fail_if(is_extended(name) && name.starts_with("requests."), "is the name of a quota, not of a resource");
    } else if !STANDARD.contains(&name) && !name.starts_with(HUGE_PAGES) {
        let advice = nearest(name, STANDARD).map_or_else(
            || format!("use {}, or a name with a domain such as \"example.com/name\"", STANDARD.join(", ")),
            |guess| format!("did you mean {guess:?}?"),
        );
        field.fail(format!("is not a resource; {advice}"));
    }
    let amount = non_negative(field)?;
    let is_whole = amount.is_multiple_of(Quantity::from_milli(1000));
    field.fail_if(is_extended(name) && !is_whole, format_args!("{amount} must be a whole number"));
    if let Some(size) = name.strip_prefix(HUGE_PAGES) {
        match Quantity::parse_non_negative(size).ok().filter(|size| *size != Quantity::default()) {
            Some(size) => {
                field.fail_if(!amount.is_multiple_of(size), format_args!("{amount} must be a whole number of pages"))
            }
            None => field
                .fail(format!("{} is not a page size; write it as in hugepages-2Mi or hugepages-1Gi", quoted(size))),
        }
    }
    Some(amount)
}

pub(super) fn non_negative(field: &Field) -> Option<Quantity> {
    Quantity::parse_non_negative(field.text()).inspect_err(|error| field.fail(error.to_string())).ok()
}

fn is_extended(name: &str) -> bool {
    name.contains('/') && !name.contains("kubernetes.io/")
}

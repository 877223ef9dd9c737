//! What a framework may say of itself.

use std::collections::BTreeSet;

use mesolet_proto::resources::validate_role;
use mesolet_proto::v1::FrameworkInfo;
use mesolet_proto::v1::framework_info::capability::Type as Capability;
use mesolet_proto::v1::scheduler::{AttributeConstraint, OfferConstraints};

use super::{Checked, require, within};
use crate::tasks::capable;

/// Mesos counts a duration in signed 64-bit nanoseconds.
const LONGEST_SECONDS: f64 = i64::MAX as f64 / 1e9;

pub(in crate::master) fn roles(info: &FrameworkInfo) -> Vec<&str> {
    match capable(info, Capability::MultiRole) {
        true => info.roles.iter().map(String::as_str).collect(),
        false => vec![info.role.as_deref().unwrap_or("*")],
    }
}

pub(in crate::master) fn check(info: &FrameworkInfo, suppressed: &[String], constraints: &OfferConstraints) -> Checked {
    if capable(info, Capability::MultiRole) {
        require(info.role.is_none(), "'FrameworkInfo.role' must not be set when the framework is MULTI_ROLE capable")?;
    } else {
        let message = "'FrameworkInfo.roles' must not be set when the framework is not MULTI_ROLE capable";
        require(info.roles.is_empty(), message)?;
    }
    let roles = roles(info);
    require(BTreeSet::from_iter(&roles).len() == roles.len(), "'FrameworkInfo.roles' contains duplicate items")?;
    within("'FrameworkInfo' contains invalid role", roles.iter().try_for_each(|role| validate_role(role)))?;
    if let Some(id) = info.id.as_ref().filter(|id| !id.value.is_empty()) {
        id.validate().map_err(|cause| cause.to_string())?;
    }
    let timeout = info.failover_timeout();
    require(timeout.abs() < LONGEST_SECONDS, format!("The framework failover_timeout ({timeout}) is invalid"))?;
    let minimums = info.offer_filters.values().flat_map(|filters| &filters.min_allocatable_resources);
    for minimum in minimums.flat_map(|minimums| &minimums.quantities) {
        require(!minimum.quantities.is_empty(), "Resource quantities must contain at least one quantity")?;
        let sound = minimum.quantities.values().all(|amount| amount.value.is_finite() && amount.value >= 0.0);
        require(sound, "Invalid resource quantity: it must be finite and not negative")?;
    }
    let own = |role: &String| roles.contains(&role.as_str());
    require(suppressed.iter().all(own), "Suppressed roles are not contained in the set of roles")?;
    for (role, constraints) in &constraints.role_constraints {
        require(own(role), format!("Offer constraints specify a role '{role}' not contained in the set of roles"))?;
        let groups = &constraints.groups;
        let filled = !groups.is_empty() && groups.iter().all(|group| !group.attribute_constraints.is_empty());
        require(filled, format!("Offer constraints for role '{role}' have no groups, or an empty one"))?;
        groups.iter().flat_map(|group| &group.attribute_constraints).try_for_each(constraint)?;
    }
    Ok(())
}

fn constraint(AttributeConstraint { selector, predicate: it }: &AttributeConstraint) -> Checked {
    let one_selector = selector.attribute_name.is_some() != selector.pseudoattribute_type.is_some();
    require(one_selector, "Exactly one of 'attribute_name' and 'pseudoattribute_type' must be set")?;
    let regex = it.text_matches.is_some() || it.text_not_matches.is_some();
    require(!regex, "The local Mesos does not implement regular expressions in offer constraints")?;
    let set = [it.exists.is_some(), it.not_exists.is_some(), it.text_equals.is_some(), it.text_not_equals.is_some()];
    require(set.contains(&true), "Unknown predicate type")
}

pub(in crate::master) fn check_update(old: &FrameworkInfo, new: &FrameworkInfo) -> Checked {
    require(old.principal == new.principal, "Changing framework's principal is not allowed.")?;
    require(old.user == new.user, "Updating 'FrameworkInfo.user' is unsupported")?;
    require(old.checkpoint() == new.checkpoint(), "Updating 'FrameworkInfo.checkpoint' is unsupported")
}

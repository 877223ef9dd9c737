//! Validation of a `FrameworkInfo` and its offer constraints.

use std::collections::BTreeSet;

use mesolet_proto::InvalidId;
use mesolet_proto::resources::{InvalidResource, validate_role};
use mesolet_proto::v1::FrameworkInfo;
use mesolet_proto::v1::framework_info::capability::Type as Capability;
use mesolet_proto::v1::scheduler::{AttributeConstraint, OfferConstraints};

use super::require;
use crate::tasks::has_capability;

/// Mesos counts a duration in signed 64-bit nanoseconds.
const MAX_SECONDS: f64 = i64::MAX as f64 / 1e9;

#[derive(Debug, thiserror::Error)]
pub(in crate::master) enum InvalidFramework {
    #[error("'FrameworkInfo.role' must not be set when the framework is MULTI_ROLE capable")]
    RoleWithMultiRole,
    #[error("'FrameworkInfo.roles' must not be set when the framework is not MULTI_ROLE capable")]
    RolesWithoutMultiRole,
    #[error("'FrameworkInfo.roles' contains duplicate items")]
    DuplicateRoles,
    #[error("Resource quantities must contain at least one quantity")]
    NoQuantities,
    #[error("Invalid resource quantity: it must be finite and not negative")]
    InvalidQuantity,
    #[error("Suppressed roles are not contained in the set of roles")]
    ForeignSuppressedRole,
    #[error("Exactly one of 'attribute_name' and 'pseudoattribute_type' must be set")]
    AmbiguousSelector,
    #[error("The local Mesos does not implement regular expressions in offer constraints")]
    RegexPredicate,
    #[error("Unknown predicate type")]
    UnknownPredicate,
    #[error("Changing framework's principal is not allowed.")]
    PrincipalChanged,
    #[error("Updating 'FrameworkInfo.user' is unsupported")]
    UserChanged,
    #[error("Updating 'FrameworkInfo.checkpoint' is unsupported")]
    CheckpointChanged,
    #[error("'FrameworkInfo' contains invalid role: {0}")]
    Role(#[from] InvalidResource),
    #[error(transparent)]
    Id(#[from] InvalidId),
    #[error("The framework failover_timeout ({0}) is invalid")]
    FailoverTimeout(f64),
    #[error("Offer constraints specify a role '{0}' not contained in the set of roles")]
    ForeignConstraintRole(String),
    #[error("Offer constraints for role '{0}' have no groups, or an empty one")]
    EmptyConstraints(String),
    #[error("Framework has been removed")]
    Removed,
}

pub(in crate::master) fn roles(info: &FrameworkInfo) -> Vec<&str> {
    match has_capability(info, Capability::MultiRole) {
        true => info.roles.iter().map(String::as_str).collect(),
        false => vec![info.role.as_deref().unwrap_or("*")],
    }
}

pub(in crate::master) fn check(
    info: &FrameworkInfo,
    suppressed: &[String],
    constraints: &OfferConstraints,
) -> Result<(), InvalidFramework> {
    if has_capability(info, Capability::MultiRole) {
        require(info.role.is_none(), InvalidFramework::RoleWithMultiRole)?;
    } else {
        require(info.roles.is_empty(), InvalidFramework::RolesWithoutMultiRole)?;
    }
    let roles = roles(info);
    require(BTreeSet::from_iter(&roles).len() == roles.len(), InvalidFramework::DuplicateRoles)?;
    roles.iter().try_for_each(|role| validate_role(role))?;
    if let Some(id) = info.id.as_ref().filter(|id| !id.value.is_empty()) {
        id.validate()?;
    }
    let timeout = info.failover_timeout();
    require(timeout.abs() < MAX_SECONDS, InvalidFramework::FailoverTimeout(timeout))?;
    let minimums = info.offer_filters.values().flat_map(|filters| &filters.min_allocatable_resources);
    for minimum in minimums.flat_map(|minimums| &minimums.quantities) {
        require(!minimum.quantities.is_empty(), InvalidFramework::NoQuantities)?;
        let is_valid = minimum.quantities.values().all(|amount| amount.value.is_finite() && amount.value >= 0.0);
        require(is_valid, InvalidFramework::InvalidQuantity)?;
    }
    let is_own_role = |role: &String| roles.contains(&role.as_str());
    require(suppressed.iter().all(is_own_role), InvalidFramework::ForeignSuppressedRole)?;
    for (role, constraints) in &constraints.role_constraints {
        require(is_own_role(role), InvalidFramework::ForeignConstraintRole(role.clone()))?;
        let groups = &constraints.groups;
        let filled = !groups.is_empty() && groups.iter().all(|group| !group.attribute_constraints.is_empty());
        require(filled, InvalidFramework::EmptyConstraints(role.clone()))?;
        groups.iter().flat_map(|group| &group.attribute_constraints).try_for_each(check_constraint)?;
    }
    Ok(())
}

fn check_constraint(
    AttributeConstraint { selector, predicate: it }: &AttributeConstraint,
) -> Result<(), InvalidFramework> {
    let one_selector = selector.attribute_name.is_some() != selector.pseudoattribute_type.is_some();
    require(one_selector, InvalidFramework::AmbiguousSelector)?;
    let regex = it.text_matches.is_some() || it.text_not_matches.is_some();
    require(!regex, InvalidFramework::RegexPredicate)?;
    let set = [it.exists.is_some(), it.not_exists.is_some(), it.text_equals.is_some(), it.text_not_equals.is_some()];
    require(set.contains(&true), InvalidFramework::UnknownPredicate)
}

pub(in crate::master) fn check_update(old: &FrameworkInfo, new: &FrameworkInfo) -> Result<(), InvalidFramework> {
    require(old.principal == new.principal, InvalidFramework::PrincipalChanged)?;
    require(old.user == new.user, InvalidFramework::UserChanged)?;
    require(old.checkpoint() == new.checkpoint(), InvalidFramework::CheckpointChanged)
}

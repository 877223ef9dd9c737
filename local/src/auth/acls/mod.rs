//! The rules of `--acls`. In each list, the first rule that matches both the principal and the object decides.
//!
//! `lists` has the lists that Mesos knows, and `text` reads and prints them.

mod lists;
#[cfg(test)]
mod tests;
mod text;

pub(crate) use self::lists::Permission;

/// The default allows everything, as Mesos does with no `--acls`.
#[derive(Debug, Default)]
pub(crate) struct Acls {
    /// Whether a request that no rule matches is allowed. Unset means that it is.
    permissive: Option<bool>,
    lists: Vec<RuleList>,
}

#[derive(Debug)]
struct RuleList {
    name: &'static str,
    objects_field: &'static str,
    rules: Vec<Rule>,
}

#[derive(Debug)]
struct Rule {
    principals: Entity,
    objects: Entity,
}

#[derive(Debug)]
struct Entity {
    /// Unset means [`EntityType::Some`].
    kind: Option<EntityType>,
    values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum EntityType {
    /// Matches its values, and allows them.
    Some,
    /// Matches everything, and allows it.
    Any,
    /// Matches everything, and refuses it.
    None,
}

impl Entity {
    fn kind(&self) -> EntityType {
        self.kind.unwrap_or(EntityType::Some)
    }

    /// No list of values matches an anonymous principal, or a request for every object.
    fn matches(&self, requested: Option<&str>, are_roles: bool) -> bool {
        let covers = |value: &str, requested: &str| match value.strip_suffix('%') {
            // `a/%` stands for every role below `a`.
            Some(parent) if are_roles && parent.ends_with('/') => requested.starts_with(parent),
            _ => value == requested,
        };
        self.kind() != EntityType::Some
            || requested.is_some_and(|requested| self.values.iter().any(|value| covers(value, requested)))
    }
}

impl Acls {
    pub(super) fn is_permissive(&self) -> bool {
        self.permissive.unwrap_or(true)
    }

    pub(super) fn allow(&self, permission: Permission, principal: Option<&str>, object: Option<&str>) -> bool {
        let list = self.lists.iter().find(|list| list.name == permission.list_name());
        let first_match = list.and_then(|list| {
            let are_roles = list.objects_field == "roles";
            list.rules
                .iter()
                .find(|it| it.principals.matches(principal, false) && it.objects.matches(object, are_roles))
        });
        first_match.map_or(self.is_permissive(), |rule| {
            rule.principals.kind() != EntityType::None && rule.objects.kind() != EntityType::None
        })
    }
}

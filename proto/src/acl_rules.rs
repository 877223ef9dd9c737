//! The `acls` flag as `GET_FLAGS` shows it, and what Mesos's own authorizer makes of it.
//!
//! The flag is given as JSON, but shown in protobuf's text format.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::FromStr;

/// How a master or agent decides what a principal may do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Authorizer {
    /// It has no ACLs, and allows everything.
    None,
    Local(AclRules),
    /// A module, which ignores `--acls`; or ACLs that cannot be read.
    Unknown,
}

impl Authorizer {
    pub fn of(flags: &BTreeMap<String, String>) -> Self {
        // The master's flag has the plural.
        let name = flags.get("authorizers").or(flags.get("authorizer"));
        match flags.get("acls") {
            _ if name.is_some_and(|name| name != "local") => Self::Unknown,
            Some(text) => text.parse().map_or(Self::Unknown, Self::Local),
            None => Self::None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AclRules {
    /// The answer if no rule applies.
    permissive: bool,
    by_acl: BTreeMap<String, Vec<Rule>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Rule {
    principals: Entity,
    objects: Entity,
    /// Only a list of roles takes `PARENT/%`, for the roles below that one.
    of_roles: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Entity {
    kind: Kind,
    values: Vec<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Kind {
    #[default]
    Some,
    Any,
    /// Applies to everything, and refuses.
    None,
}

impl Entity {
    fn applies(&self, name: Option<&[u8]>, of_roles: bool) -> bool {
        let fits = |value: &Vec<u8>, name: &[u8]| match value.ends_with(b"/%") && of_roles {
            true => name.starts_with(&value[..value.len() - 1]),
            false => value == name,
        };
        self.kind != Kind::Some || name.is_some_and(|name| self.values.iter().any(|value| fits(value, name)))
    }
}

impl AclRules {
    /// `acl` is a key of `--acls`. `principal` is `None` for a caller that was not authenticated, and `object` for an
    /// action that has none; only a rule for any applies to those.
    pub fn allows(&self, acl: &str, principal: Option<&str>, object: Option<&str>) -> bool {
        self.allows_bytes(acl, principal.map(str::as_bytes), object)
    }

    pub fn allows_someone(&self, acl: &str, object: Option<&str>) -> bool {
        let named = self.rules(acl).flat_map(|rule| &rule.principals.values).map(|name| Some(name.as_slice()));
        // Every principal that no rule names is treated like no principal.
        named.chain([None]).any(|principal| self.allows_bytes(acl, principal, object))
    }

    fn rules(&self, acl: &str) -> impl Iterator<Item = &Rule> {
        self.by_acl.get(acl).into_iter().flatten()
    }

    /// The first rule that applies decides.
    fn allows_bytes(&self, acl: &str, principal: Option<&[u8]>, object: Option<&str>) -> bool {
        let applies = |rule: &&Rule| {
            rule.principals.applies(principal, false) && rule.objects.applies(object.map(str::as_bytes), rule.of_roles)
        };
        let grants = |rule: &Rule| rule.principals.kind != Kind::None && rule.objects.kind != Kind::None;
        self.rules(acl).find(applies).map_or(self.permissive, grants)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("these are not ACLs in the form in which Mesos shows them")]
pub struct InvalidAcls;

impl FromStr for AclRules {
    type Err = InvalidAcls;

    /// Mesos writes one field on each line, and escapes line breaks in strings.
    fn from_str(text: &str) -> Result<Self, InvalidAcls> {
        let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
        let mut rules = Self { permissive: true, by_acl: BTreeMap::new() };
        while let Some(line) = lines.next() {
            match line.strip_prefix("permissive: ") {
                Some(value) => rules.permissive = value.parse().or(Err(InvalidAcls))?,
                None => {
                    let acl = line.strip_suffix(" {").ok_or(InvalidAcls)?;
                    rules.by_acl.entry(acl.to_owned()).or_default().push(rule(&mut lines).ok_or(InvalidAcls)?);
                }
            }
        }
        Ok(rules)
    }
}

fn rule<'a>(lines: &mut impl Iterator<Item = &'a str>) -> Option<Rule> {
    let mut rule = Rule::default();
    loop {
        match lines.next()? {
            "}" => return Some(rule),
            "principals {" => rule.principals = entity(lines)?,
            line => (rule.of_roles, rule.objects) = (line.strip_suffix(" {")? == "roles", entity(lines)?),
        }
    }
}

fn entity<'a>(lines: &mut impl Iterator<Item = &'a str>) -> Option<Entity> {
    let mut entity = Entity::default();
    loop {
        match lines.next()? {
            "}" => return Some(entity),
            "type: SOME" => entity.kind = Kind::Some,
            "type: ANY" => entity.kind = Kind::Any,
            "type: NONE" => entity.kind = Kind::None,
            line => entity.values.push(unescape(line.strip_prefix("values: \"")?.strip_suffix('"')?)?),
        }
    }
}

fn unescape(text: &str) -> Option<Vec<u8>> {
    fn number(bytes: &mut Peekable<impl Iterator<Item = u8>>, radix: u32, most: usize) -> Option<u8> {
        let digits = std::iter::from_fn(|| bytes.next_if(|byte| char::from(*byte).is_digit(radix))).take(most);
        u8::from_str_radix(&String::from_iter(digits.map(char::from)), radix).ok()
    }
    let (mut bytes, mut plain) = (text.bytes().peekable(), Vec::new());
    while let Some(byte) = bytes.next() {
        plain.push(match byte {
            b'\\' if bytes.peek()?.is_ascii_digit() => number(&mut bytes, 8, 3)?,
            b'\\' => match bytes.next()? {
                b'x' => number(&mut bytes, 16, 2)?,
                b'n' => b'\n',
                b'r' => b'\r',
                b't' => b'\t',
                quoted => quoted,
            },
            other => other,
        });
    }
    Some(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(acl: &str, principals: &str, field: &str, objects: &str) -> String {
        format!("{acl} {{\n  principals {{\n    {principals}\n  }}\n  {field} {{\n    {objects}\n  }}\n}}\n")
    }

    #[test]
    fn the_first_rule_that_applies_decides() {
        let text = rule("run_tasks", r#"values: "a""#, "users", r#"values: "root""#)
            + &rule("run_tasks", "type: NONE", "users", r#"values: "root""#);
        let rules: AclRules = text.parse().unwrap();
        let as_root = |principal| rules.allows("run_tasks", principal, Some("root"));
        assert_eq!([Some("a"), Some("b"), None].map(as_root), [true, false, false]);
        assert!(rules.allows("run_tasks", Some("b"), Some("nobody")) && rules.allows("view_flags", None, None));
    }

    #[test]
    fn what_no_rule_allows_is_refused_unless_permissive() {
        let text = "permissive: false\n".to_owned() + &rule("view_flags", r#"values: "a""#, "flags", "type: ANY");
        let rules: AclRules = text.parse().unwrap();
        assert!(rules.allows("view_flags", Some("a"), None) && !rules.allows("view_flags", None, None));
        assert!(rules.allows_someone("view_flags", None) && !rules.allows_someone("run_tasks", Some("root")));
    }

    #[test]
    fn a_percent_sign_stands_for_the_roles_below_but_not_for_users() {
        let rules = |field| format!("permissive: false\n{}", rule("x", "type: ANY", field, r#"values: "a/%""#));
        let allows = |field, name| rules(field).parse::<AclRules>().unwrap().allows("x", None, Some(name));
        assert_eq!(["a/b/c", "a", "ab"].map(|role| allows("roles", role)), [true, false, false]);
        assert!(!allows("users", "a/b"));
    }

    #[test]
    fn a_name_is_unescaped() {
        let text = rule("x", r#"values: "\303\251 \"}\\1""#, "users", "type: NONE");
        assert!(!text.parse::<AclRules>().unwrap().allows("x", Some(r#"é "}\1"#), None));
    }

    #[test]
    fn a_module_or_an_unreadable_flag_leaves_the_answer_open() {
        let of = |flags: &[(&str, &str)]| Authorizer::of(&flags.iter().map(|it| (it.0.into(), it.1.into())).collect());
        assert_eq!(of(&[("authorizers", "local")]), Authorizer::None);
        assert_eq!(of(&[("authorizer", "org_module"), ("acls", "")]), Authorizer::Unknown);
        for text in ["{}", "x {", "x {\nusers {\ntype: ALL\n}\n}"] {
            assert_eq!(of(&[("acls", text)]), Authorizer::Unknown, "{text}");
        }
    }
}

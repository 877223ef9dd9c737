//! Reads ACLs from Mesos's JSON, and prints them in protobuf's text format, as `GET_FLAGS` does.

use std::fmt;

use serde_json::{Map, Value};

use super::lists::{ENDPOINTS, LISTS, Objects};
use super::{Acls, Entity, EntityType, Rule, RuleList};
use crate::{Error, flags};

const ENTITY_TYPES: [(&str, EntityType); 3] =
    [("SOME", EntityType::Some), ("ANY", EntityType::Any), ("NONE", EntityType::None)];

impl Acls {
    pub(crate) fn from_flag(value: Option<&str>) -> Result<Self, Error> {
        value.map_or_else(|| Ok(Self::default()), |value| Self::from_json(&flags::json_or_file("acls", value)?))
    }

    fn from_json(json: &Map<String, Value>) -> Result<Self, Error> {
        for name in json.keys().filter(|name| *name != "permissive" && LISTS.iter().all(|list| list.0 != *name)) {
            tracing::warn!("--acls: Mesos has no ACL named {name:?}, and ignores it");
        }
        let permissive = match json.get("permissive").unwrap_or(&Value::Null) {
            Value::Null => None,
            Value::Bool(value) => Some(*value),
            Value::String(text) if let Ok(value) = text.parse() => Some(value),
            _ => return Err(invalid("permissive", "it must be true or false")),
        };
        let mut lists = Vec::new();
        for (name, objects_field, objects) in LISTS {
            let numbered = items(json.get(name)).into_iter().enumerate();
            let rules = numbered.map(|(index, json)| rule(&format!("{name}[{index}]"), json, objects_field, objects));
            lists.push(RuleList { name, objects_field, rules: rules.collect::<Result<_, _>>()? });
        }
        lists.retain(|list| !list.rules.is_empty());
        Ok(Self { permissive, lists })
    }
}

fn invalid(path: &str, problem: impl fmt::Display) -> Error {
    Error::flag("acls", format!("{path}: {problem}"))
}

/// In Mesos's JSON, `null` means unset, and a lone value is a list of one.
fn items(field: Option<&Value>) -> Vec<&Value> {
    match field {
        None | Some(Value::Null) => Vec::new(),
        Some(Value::Array(items)) => items.iter().filter(|item| !item.is_null()).collect(),
        Some(lone) => vec![lone],
    }
}

fn rule(path: &str, json: &Value, objects_field: &str, allowed: Objects) -> Result<Rule, Error> {
    let principals = entity(&format!("{path}.principals"), &json["principals"])?;
    let path = format!("{path}.{objects_field}");
    let objects = entity(&path, &json[objects_field])?;
    if objects.kind() == EntityType::Some {
        if allowed == Objects::AnyOrNone {
            return Err(invalid(&path, r#"it cannot have values; write {"type":"ANY"} or {"type":"NONE"}"#));
        }
        if allowed == Objects::Endpoints && objects.values.iter().any(|it| !ENDPOINTS.contains(&it.as_str())) {
            return Err(invalid(&path, format_args!("Mesos authorizes only {}", ENDPOINTS.join(", "))));
        }
    }
    Ok(Rule { principals, objects })
}

fn entity(path: &str, json: &Value) -> Result<Entity, Error> {
    let malformed = || invalid(path, r#"it must be {"values":["NAME"]}, {"type":"ANY"} or {"type":"NONE"}"#);
    let fields = json.as_object().ok_or_else(malformed)?;
    let values = items(fields.get("values")).into_iter().map(|value| value.as_str().map(str::to_owned));
    let values = values.collect::<Option<_>>().ok_or_else(malformed)?;
    let kind = match &json["type"] {
        Value::Null => None,
        Value::String(name) if let Some((_, kind)) = ENTITY_TYPES.iter().find(|it| it.0 == name) => Some(*kind),
        Value::String(name) => {
            tracing::warn!("--acls: {path}: Mesos has no type named {name:?}, and reads it as SOME");
            None
        }
        _ => return Err(malformed()),
    };
    Ok(Entity { kind, values })
}

impl fmt::Display for Acls {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(permissive) = self.permissive {
            writeln!(out, "permissive: {permissive}")?;
        }
        for list in &self.lists {
            for Rule { principals, objects } in &list.rules {
                let (name, field) = (list.name, list.objects_field);
                writeln!(out, "{name} {{\n  principals {{\n{principals}  }}\n  {field} {{\n{objects}  }}\n}}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Entity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((name, _)) = ENTITY_TYPES.iter().find(|it| Some(it.1) == self.kind) {
            writeln!(out, "    type: {name}")?;
        }
        self.values.iter().try_for_each(|value| writeln!(out, "    values: \"{}\"", value.as_bytes().escape_ascii()))
    }
}

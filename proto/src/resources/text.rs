//! The text forms of an agent's `--resources` and `--attributes`.

use std::fmt;
use std::str::FromStr;

use super::resource::Amount;
use super::validate::InvalidResource::{self, Rule};
use super::{Ranges, Resources};
use crate::v1::{Attribute, Resource, Value, value};

/// `cpus:1.5;mem(role):700;ports:[31000-32000];disks:{a,b}`, or a JSON array of `Resource`s.
///
/// Unlike [`Resources`], the list keeps an amount of zero, by which an operator says "offer none".
pub fn parse_resources(text: &str) -> Result<Vec<Resource>, InvalidResource> {
    let mut resources: Vec<Resource> = if text.trim_start().starts_with('[') {
        serde_json::from_str(text).map_err(|cause| InvalidResource::Json { cause: cause.to_string() })?
    } else {
        let parse = |entry| parse_resource(entry).map_err(|cause| in_entry(entry, cause));
        entries(text).map(parse).collect::<Result<_, _>>()?
    };
    for resource in &resources {
        resource.validate().map_err(|cause| in_entry(&resource.name, cause))?;
        if resources.iter().any(|other| other.name == resource.name && other.r#type != resource.r#type) {
            return Err(in_entry(&resource.name, Rule("it is given twice, with different types")));
        }
    }
    resources.iter_mut().for_each(Resource::upgrade);
    Ok(resources)
}

/// `rack:r1;gen:3;slots:[1-4]`
pub fn parse_attributes(text: &str) -> Result<Vec<Attribute>, InvalidResource> {
    let parse = |entry: &str| {
        let named = entry.split_once(':').filter(|(name, _)| !name.is_empty());
        let (name, value) = named.ok_or(Rule("write an attribute as name:value, such as rack:r1"))?;
        let Value { r#type, scalar, ranges, set: None, text } = parse_value(value)? else {
            return Err(Rule("an attribute cannot be a set"));
        };
        Ok(Attribute { name: name.to_owned(), r#type, scalar, ranges, text, set: None })
    };
    entries(text).map(|entry| parse(entry).map_err(|cause| in_entry(entry, cause))).collect()
}

fn entries(text: &str) -> impl Iterator<Item = &str> {
    text.split([';', '\n']).map(str::trim).filter(|entry| !entry.is_empty())
}

fn in_entry(entry: &str, cause: InvalidResource) -> InvalidResource {
    InvalidResource::InEntry { entry: entry.to_owned(), cause: Box::new(cause) }
}

fn parse_resource(entry: &str) -> Result<Resource, InvalidResource> {
    let (name, value) = entry.split_once(':').ok_or(Rule("write a resource as name:value, such as cpus:2"))?;
    let (name, role) = name.split_once('(').map_or((name, None), |(name, role)| (name, Some(role.trim_end())));
    let role = role.map(|role| role.strip_suffix(')').ok_or(Rule("the role lacks its closing ')'"))).transpose()?;
    let Value { r#type, scalar, ranges, set, text: None } = parse_value(value)? else {
        return Err(Rule("the value must be a number with no unit (mem and disk are in MiB), [ranges] or {a set}"));
    };
    let (name, role) = (name.trim().to_owned(), role.map(|role| role.trim().to_owned()));
    Ok(Resource { name, r#type, scalar, ranges, set, role, ..Resource::default() })
}

fn parse_value(text: &str) -> Result<Value, InvalidResource> {
    let text = text.replace(' ', "");
    let inside =
        |open, close| Some(text.strip_prefix(open)?.strip_suffix(close)?.split(',').filter(|item| !item.is_empty()));
    let typed = |kind: value::Type| Value { r#type: kind.into(), ..Value::default() };
    if let Some(spans) = inside('[', ']') {
        let span = |span: &str| {
            let (begin, end) = span.split_once('-')?;
            Some(begin.parse::<u64>().ok()?..=end.parse().ok()?).filter(|span| !span.is_empty())
        };
        let ranges: Option<Ranges> = spans.map(span).collect();
        let ranges = ranges.ok_or(Rule("write each range as low-high, such as [80-80,31000-32000]"))?;
        Ok(Value { ranges: Some((&ranges).into()), ..typed(value::Type::Ranges) })
    } else if let Some(items) = inside('{', '}') {
        Ok(Value { set: Some(value::Set { item: items.map(str::to_owned).collect() }), ..typed(value::Type::Set) })
    } else if text.is_empty() || text.contains(['[', ']', '{', '}']) {
        Err(Rule("the value is empty, or its brackets do not match"))
    } else if let Some(value) = text.parse().ok().filter(|value: &f64| value.is_finite()) {
        Ok(Value { scalar: Some(value::Scalar { value }), ..typed(value::Type::Scalar) })
    } else {
        Ok(Value { text: Some(value::Text { value: text }), ..typed(value::Type::Text) })
    }
}

impl FromStr for Resources {
    type Err = InvalidResource;

    fn from_str(text: &str) -> Result<Self, InvalidResource> {
        parse_resources(text).map(Self::from)
    }
}

/// The text form, for people to read. It adds a volume's ID in brackets, which cannot be parsed back.
impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (resource, amount)) in self.0.iter().enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "; " }, resource.name)?;
            if let Some(role) = resource.reserved_role() {
                write!(f, "({role})")?;
            }
            if let Some(id) = resource.persistence_id() {
                write!(f, "[{id}]")?;
            }
            match amount {
                Amount::Scalar(amount) => write!(f, ":{amount}")?,
                Amount::Ranges(ranges) => write!(f, ":[{ranges}]")?,
                Amount::Set(items) => write!(f, ":{{{}}}", Vec::from_iter(items.clone()).join(", "))?,
            }
        }
        Ok(())
    }
}

//! Mesos's checks on a resource and on a role's name.

use std::collections::BTreeSet;

use super::resource::UNRESERVED;
use crate::v1::resource::reservation_info::Type::{Dynamic, Static};
use crate::v1::{Resource, value};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidResource {
    #[error("{entry:?}: {cause}")]
    InEntry { entry: String, cause: Box<Self> },
    #[error("not a JSON array of resources: {cause}")]
    Json { cause: String },
    /// The rule that is broken, in Mesos's wording where Mesos has the same check, or how to write the text form.
    #[error("{0}")]
    Rule(&'static str),
    #[error(
        "{0:?} is not a role: no part between slashes may be empty, '.', '..' or '*', start with '-', or hold white space"
    )]
    Role(String),
    /// The message does not have exactly the one value field that its type calls for.
    #[error("Invalid {} resource", .0.as_str_name().to_lowercase())]
    ValueField(value::Type),
}

fn require(holds: bool, rule: &'static str) -> Result<(), InvalidResource> {
    if holds { Ok(()) } else { Err(InvalidResource::Rule(rule)) }
}

pub fn validate_role(role: &str) -> Result<(), InvalidResource> {
    let is_valid_part = |part: &str| {
        !matches!(part, "" | "." | ".." | UNRESERVED)
            && !part.starts_with('-')
            && !part.contains(['\t', '\n', '\x0b', '\x0c', '\r', ' ', '\x7f'])
    };
    let is_valid = role == UNRESERVED || role.split('/').all(is_valid_part);
    if is_valid { Ok(()) } else { Err(InvalidResource::Role(role.to_owned())) }
}

impl Resource {
    pub fn validate(&self) -> Result<(), InvalidResource> {
        require(!self.name.is_empty(), "Empty resource name")?;
        self.validate_amount()?;
        require(self.disk.is_none() || self.name == "disk", "DiskInfo may be set only for the disk resource")?;
        require(self.shared.is_none() || self.persistence_id().is_some(), "Only persistent volumes can be shared")?;
        if self.reservations.is_empty() { self.validate_legacy_reservation() } else { self.validate_reservations() }
    }

    fn validate_amount(&self) -> Result<(), InvalidResource> {
        match (self.r#type(), &self.scalar, &self.ranges, &self.set) {
            (value::Type::Scalar, Some(scalar), None, None) => {
                require(scalar.value.is_finite(), "Invalid scalar resource: value is not finite")?;
                require(scalar.value >= 0.0, "Invalid scalar resource: value < 0")
            }
            (value::Type::Ranges, None, Some(ranges), None) => {
                let mut spans: Vec<_> = ranges.range.iter().map(|range| (range.begin, range.end)).collect();
                spans.sort_unstable();
                require(spans.iter().all(|span| span.0 <= span.1), "Invalid ranges resource: begin > end")?;
                require(spans.is_sorted_by(|a, b| a.1 < b.0), "Invalid ranges resource: overlapping ranges")
            }
            (value::Type::Set, None, None, Some(value::Set { item })) => {
                require(BTreeSet::from_iter(item).len() == item.len(), "Invalid set resource: duplicated elements")
            }
            (value::Type::Text, ..) => Err(InvalidResource::Rule("Unsupported resource type")),
            (kind, ..) => Err(InvalidResource::ValueField(kind)),
        }
    }

    fn validate_legacy_reservation(&self) -> Result<(), InvalidResource> {
        validate_role(self.role.as_deref().unwrap_or(UNRESERVED))?;
        let Some(reservation) = &self.reservation else { return Ok(()) };
        let is_legacy = reservation.r#type.is_none() && reservation.role.is_none();
        require(is_legacy, "'Resource.reservation' takes no type or role")?;
        require(self.reserved_role().is_some(), "Invalid reservation: role \"*\" cannot be dynamically reserved")
    }

    fn validate_reservations(&self) -> Result<(), InvalidResource> {
        for reservation in &self.reservations {
            require(matches!(reservation.r#type(), Static | Dynamic), "Invalid reservation: its type must be set")?;
            validate_role(reservation.role())?;
            require(reservation.role() != UNRESERVED, "Invalid reservation: role \"*\" cannot be reserved")?;
        }
        for (outer, inner) in self.reservations.iter().zip(&self.reservations[1..]) {
            require(inner.r#type() == Dynamic, "Invalid refined reservation: it cannot be STATIC")?;
            let below = inner.role().strip_prefix(outer.role()).is_some_and(|rest| rest.starts_with('/'));
            require(below, "Invalid refined reservation: its role must be below the one before it")?;
        }
        if self.role.is_none() && self.reservation.is_none() {
            return Ok(());
        }
        let mut expected = self.clone();
        expected.add_legacy_fields();
        let agree = (&self.role, &self.reservation) == (&expected.role, &expected.reservation);
        require(agree, "Invalid resource format: 'role' and 'reservation' do not match 'reservations'")
    }
}

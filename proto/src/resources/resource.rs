//! One `Resource` message: its constructors, its accessors, and its two formats for reservations.

use std::collections::BTreeSet;

use super::{Ranges, Scalar};
use crate::v1::resource::disk_info::source;
use crate::v1::resource::{ReservationInfo, reservation_info};
use crate::v1::{Labels, Resource, value};

/// The role of an unreserved resource, in the format from before reservation refinement.
pub(super) const UNRESERVED: &str = "*";

/// How much of a resource there is.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Amount {
    Scalar(Scalar),
    Ranges(Ranges),
    Set(BTreeSet<String>),
}

impl Amount {
    pub(super) fn of(resource: &Resource) -> Option<Self> {
        match resource.r#type() {
            value::Type::Scalar => resource.scalar.map(|scalar| Self::Scalar(Scalar::from_f64(scalar.value))),
            value::Type::Ranges => resource.ranges.as_ref().map(|ranges| Self::Ranges(ranges.into())),
            value::Type::Set => resource.set.as_ref().map(|set| Self::Set(set.item.iter().cloned().collect())),
            value::Type::Text => None,
        }
    }

    pub(super) fn scalar(&self) -> Option<Scalar> {
        if let Self::Scalar(scalar) = self { Some(*scalar) } else { None }
    }

    pub(super) fn store_in(&self, resource: &mut Resource) {
        (resource.scalar, resource.ranges, resource.set) = (None, None, None);
        match self {
            Self::Scalar(amount) => resource.scalar = Some(value::Scalar { value: amount.to_f64() }),
            Self::Ranges(ranges) => resource.ranges = Some(ranges.into()),
            Self::Set(items) => resource.set = Some(value::Set { item: items.iter().cloned().collect() }),
        }
        resource.set_type(match self {
            Self::Scalar(_) => value::Type::Scalar,
            Self::Ranges(_) => value::Type::Ranges,
            Self::Set(_) => value::Type::Set,
        });
    }

    pub(super) fn is_empty(&self) -> bool {
        match self {
            Self::Scalar(amount) => *amount == Scalar::ZERO,
            Self::Ranges(ranges) => ranges.is_empty(),
            Self::Set(items) => items.is_empty(),
        }
    }

    pub(super) fn plus(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Scalar(a), Self::Scalar(b)) => Self::Scalar(*a + *b),
            (Self::Ranges(a), Self::Ranges(b)) => Self::Ranges(a.union(b)),
            (Self::Set(a), Self::Set(b)) => Self::Set(a | b),
            _ => self.clone(),
        }
    }

    pub(super) fn minus(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Scalar(a), Self::Scalar(b)) => Self::Scalar(*a - *b),
            (Self::Ranges(a), Self::Ranges(b)) => Self::Ranges(a.difference(b)),
            (Self::Set(a), Self::Set(b)) => Self::Set(a - b),
            _ => self.clone(),
        }
    }
}

impl Resource {
    pub fn new_scalar(name: impl Into<String>, amount: Scalar) -> Self {
        Self { name: name.into(), ..Self::default() }.with_amount(&Amount::Scalar(amount))
    }

    pub fn new_ranges(name: impl Into<String>, ranges: impl Into<Ranges>) -> Self {
        Self { name: name.into(), ..Self::default() }.with_amount(&Amount::Ranges(ranges.into()))
    }

    pub(super) fn with_amount(mut self, amount: &Amount) -> Self {
        amount.store_in(&mut self);
        self
    }

    /// The role that holds the innermost reservation, in either format.
    pub fn reserved_role(&self) -> Option<&str> {
        match self.reservations.last() {
            Some(reservation) => reservation.role.as_deref(),
            None => self.role.as_deref().filter(|&role| role != UNRESERVED),
        }
    }

    pub fn is_dynamically_reserved(&self) -> bool {
        match self.reservations.last() {
            Some(reservation) => reservation.r#type() == reservation_info::Type::Dynamic,
            None => self.reservation.is_some(),
        }
    }

    pub fn allocation_role(&self) -> Option<&str> {
        self.allocation_info.as_ref()?.role.as_deref()
    }

    /// Set if this is a persistent volume.
    pub fn persistence_id(&self) -> Option<&str> {
        Some(&self.disk.as_ref()?.persistence.as_ref()?.id)
    }

    /// Converts to the format of frameworks with `RESERVATION_REFINEMENT`: `reservations` alone.
    pub fn upgrade(&mut self) {
        let (role, dynamic) = (self.role.take().filter(|role| role != UNRESERVED), self.reservation.take());
        if self.reservations.is_empty() && role.is_some() {
            let kind = if dynamic.is_some() { reservation_info::Type::Dynamic } else { reservation_info::Type::Static };
            self.reservations.push(ReservationInfo { role, r#type: Some(kind.into()), ..dynamic.unwrap_or_default() });
        }
    }

    /// Also sets the older `role` and `reservation` where they can express the reservation, as Mesos does in what it
    /// sends.
    pub fn add_legacy_fields(&mut self) {
        self.upgrade();
        match self.reservations.as_slice() {
            [] => self.role = Some(UNRESERVED.to_owned()),
            [only] => {
                self.role.clone_from(&only.role);
                let legacy = || ReservationInfo { role: None, r#type: None, ..only.clone() };
                self.reservation = self.is_dynamically_reserved().then(legacy);
            }
            _ => {}
        }
    }

    /// Volumes, whole disks and shared resources are neither split nor merged.
    pub(super) fn is_indivisible(&self) -> bool {
        let whole_disk =
            self.disk.as_ref().and_then(|disk| disk.source.as_ref()).is_some_and(|source| match source.r#type() {
                source::Type::Mount | source::Type::Block => true,
                source::Type::Raw => source.id.is_some(),
                source::Type::Path | source::Type::Unknown => false,
            });
        whole_disk || self.shared.is_some() || self.persistence_id().is_some()
    }

    /// Whether the two differ only in their amount. Both must be upgraded. As in Mesos, where a volume is mounted does
    /// not count.
    pub(super) fn same_kind(&self, other: &Self) -> bool {
        self.name == other.name
            && self.r#type == other.r#type
            && self.allocation_info == other.allocation_info
            && self.reservations.len() == other.reservations.len()
            && self.reservations.iter().zip(&other.reservations).all(|(a, b)| same_reservation(a, b))
            && self.disk.as_ref().map(|disk| &disk.source) == other.disk.as_ref().map(|disk| &disk.source)
            && self.persistence_id() == other.persistence_id()
            && self.revocable == other.revocable
            && self.shared == other.shared
            && self.provider_id == other.provider_id
    }
}

fn same_reservation(a: &ReservationInfo, b: &ReservationInfo) -> bool {
    fn in_any_order(labels: &Labels) -> Vec<(&str, &str)> {
        let mut pairs: Vec<_> = labels.labels.iter().map(|label| (label.key.as_str(), label.value())).collect();
        pairs.sort_unstable();
        pairs
    }
    (a.r#type, &a.role, &a.principal) == (b.r#type, &b.role, &b.principal)
        && a.labels.as_ref().map(in_any_order) == b.labels.as_ref().map(in_any_order)
}

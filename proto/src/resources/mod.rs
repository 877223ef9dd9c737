//! Exact arithmetic on resources, by Mesos's rules.
//!
//! Two resources add up only if they agree in all but their amount: name, reservations, allocation, disk and so on.
//! `resource` has the methods of one message, `validate` the checks on it, and `text` the form that flags use. `scalar`
//! and `ranges` are the amounts.

mod ranges;
mod resource;
mod scalar;
#[cfg(test)]
mod tests;
mod text;
mod validate;

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub, SubAssign};

pub use ranges::Ranges;
use resource::Amount;
pub use scalar::Scalar;
pub use text::{parse_attributes, parse_resources};
pub use validate::{InvalidResource, validate_role};

use crate::v1::Resource;
use crate::v1::resource::AllocationInfo;

pub const CPUS: &str = "cpus";
/// In MiB.
pub const MEM: &str = "mem";
/// In MiB.
pub const DISK: &str = "disk";
pub const PORTS: &str = "ports";

/// A collection with resources of the same kind merged, empty ones left out, and reservations in the upgraded format.
///
/// Build one with `collect()` or `from` of messages. It does not validate them: see [`Resource::validate`].
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(from = "Vec<Resource>", into = "Vec<Resource>")]
pub struct Resources(Vec<(Resource, Amount)>);

impl Resources {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Resource> {
        self.0.iter().map(|(resource, _)| resource)
    }

    pub fn to_vec(&self) -> Vec<Resource> {
        self.iter().cloned().collect()
    }

    /// The sum of every scalar of this name, however it is reserved.
    pub fn scalar(&self, name: &str) -> Scalar {
        self.amounts(name).filter_map(Amount::scalar).sum()
    }

    /// The union of all ranges of this name, however they are reserved.
    pub fn ranges(&self, name: &str) -> Ranges {
        let all = self.amounts(name).filter_map(|it| if let Amount::Ranges(ranges) = it { Some(ranges) } else { None });
        all.flat_map(Ranges::spans).collect()
    }

    pub fn contains(&self, other: &Self) -> bool {
        self.checked_sub(other).is_some()
    }

    /// What is left without `other`, or `None` if any of it is not here. The `-` operator takes what it can.
    pub fn checked_sub(&self, other: &Self) -> Option<Self> {
        let mut left = self.clone();
        other.0.iter().all(|(resource, amount)| left.remove(resource, amount)).then_some(left)
    }

    pub fn filter(&self, mut keep: impl FnMut(&Resource) -> bool) -> Self {
        Self(self.0.iter().filter(|(resource, _)| keep(resource)).cloned().collect())
    }

    /// Changes each resource, and merges those that become the same kind.
    pub fn map(&self, mut change: impl FnMut(&mut Resource)) -> Self {
        let mut resources = self.to_vec();
        resources.iter_mut().for_each(&mut change);
        resources.into()
    }

    pub fn allocated_to(&self, role: &str) -> Self {
        self.map(|resource| resource.allocation_info = Some(AllocationInfo { role: Some(role.to_owned()) }))
    }

    pub fn unallocated(&self) -> Self {
        self.map(|resource| resource.allocation_info = None)
    }

    /// Removes and returns this much of a scalar, or nothing if there is too little.
    ///
    /// Reservations go first, since no other role can use them. Volumes, whole disks and revocable resources are never
    /// taken: they are not interchangeable with the rest.
    pub fn take_scalar(&mut self, name: &str, amount: Scalar) -> Option<Self> {
        self.take(name, Amount::Scalar(amount))
    }

    /// As [`Self::take_scalar`], for exactly these numbers.
    pub fn take_ranges(&mut self, name: &str, ranges: &Ranges) -> Option<Self> {
        self.take(name, Amount::Ranges(ranges.clone()))
    }

    /// The most that [`Self::take_scalar`] would give after a [`Self::filter`]. It copies nothing.
    pub fn takeable(&self, name: &str, keep: impl Fn(&Resource) -> bool) -> Scalar {
        let kept = self.interchangeable(name).filter(|(resource, _)| keep(resource));
        kept.filter_map(|(_, amount)| amount.scalar()).sum()
    }

    fn interchangeable<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a (Resource, Amount)> {
        self.0.iter().filter(move |(held, _)| held.name == name && !held.is_indivisible() && held.revocable.is_none())
    }

    fn take(&mut self, name: &str, mut wanted: Amount) -> Option<Self> {
        let mut candidates: Vec<_> = self.interchangeable(name).collect();
        candidates.sort_by_key(|(resource, _)| Reverse(resource.reservations.len()));
        let mut taken = Self::default();
        for (resource, held) in candidates {
            let still_wanted = wanted.minus(held);
            taken.insert(resource.clone(), wanted.minus(&still_wanted));
            wanted = still_wanted;
        }
        wanted.is_empty().then(|| {
            *self -= &taken;
            taken
        })
    }

    fn amounts<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Amount> {
        self.0.iter().filter(move |(resource, _)| resource.name == name).map(|(_, amount)| amount)
    }

    fn insert_message(&mut self, mut resource: Resource) {
        resource.upgrade();
        if let Some(amount) = Amount::of(&resource) {
            self.insert(resource, amount);
        }
    }

    fn insert(&mut self, resource: Resource, amount: Amount) {
        if amount.is_empty() {
            return;
        }
        match self.0.iter_mut().find(|(held, _)| held.same_kind(&resource) && !held.is_indivisible()) {
            Some((held, total)) => {
                *total = total.plus(&amount);
                total.store_in(held);
            }
            None => self.0.push((resource.with_amount(&amount), amount)),
        }
    }

    /// Removes as much of `amount` as is here, and returns whether that was all of it.
    fn remove(&mut self, resource: &Resource, amount: &Amount) -> bool {
        let fits = |held: &Resource, total| held.same_kind(resource) && (!held.is_indivisible() || total == amount);
        let Some(index) = self.0.iter().position(|(held, total)| fits(held, total)) else { return false };
        let (held, total) = &mut self.0[index];
        let all = amount.minus(total).is_empty();
        *total = total.minus(amount);
        total.store_in(held);
        if total.is_empty() {
            self.0.remove(index);
        }
        all
    }
}

impl PartialEq for Resources {
    fn eq(&self, other: &Self) -> bool {
        self.checked_sub(other).is_some_and(|left| left.is_empty())
    }
}

impl Eq for Resources {}

impl<R: Borrow<Resource>> Extend<R> for Resources {
    fn extend<I: IntoIterator<Item = R>>(&mut self, resources: I) {
        resources.into_iter().for_each(|resource| self.insert_message(resource.borrow().clone()));
    }
}

impl<R: Borrow<Resource>> FromIterator<R> for Resources {
    fn from_iter<I: IntoIterator<Item = R>>(resources: I) -> Self {
        let mut all = Self::default();
        all.extend(resources);
        all
    }
}

impl From<Vec<Resource>> for Resources {
    fn from(resources: Vec<Resource>) -> Self {
        let mut all = Self(Vec::with_capacity(resources.len()));
        resources.into_iter().for_each(|resource| all.insert_message(resource));
        all
    }
}

impl From<&[Resource]> for Resources {
    fn from(resources: &[Resource]) -> Self {
        Self::from_iter(resources)
    }
}

impl From<Resources> for Vec<Resource> {
    fn from(resources: Resources) -> Self {
        resources.0.into_iter().map(|(resource, _)| resource).collect()
    }
}

impl<R: Borrow<Self>> AddAssign<R> for Resources {
    fn add_assign(&mut self, other: R) {
        for (resource, amount) in &other.borrow().0 {
            self.insert(resource.clone(), amount.clone());
        }
    }
}

impl<R: Borrow<Self>> SubAssign<R> for Resources {
    fn sub_assign(&mut self, other: R) {
        for (resource, amount) in &other.borrow().0 {
            self.remove(resource, amount);
        }
    }
}

impl<R: Borrow<Self>> Add<R> for Resources {
    type Output = Self;
    fn add(mut self, other: R) -> Self {
        self += other;
        self
    }
}

impl<R: Borrow<Self>> Sub<R> for Resources {
    type Output = Self;
    fn sub(mut self, other: R) -> Self {
        self -= other;
        self
    }
}

impl<R: Borrow<Self>> Sum<R> for Resources {
    fn sum<I: Iterator<Item = R>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}

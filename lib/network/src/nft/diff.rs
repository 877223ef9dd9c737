//! The commands that turn one version of a table into another.

use std::collections::HashSet;

use nftables::expr::Expression;
use nftables::schema::{self, FlushObject, NfCmd, NfListObject, SetFlag, SetTypeValue};
use nftables::types::NfFamily;

use super::table::{Chain, Element, Set, SetKind, Table};

pub(super) type Command = NfCmd<'static>;

/// Makes the objects that commands name, for one table.
struct Objects<'a> {
    family: NfFamily,
    table: &'a str,
}

pub(super) fn delete_table(family: NfFamily, table: &str) -> Vec<Command> {
    let table = Objects { family, table }.table();
    // Adding it first makes the deletion succeed if the table is gone.
    vec![NfCmd::Add(table.clone()), NfCmd::Delete(table)]
}

/// `old` is `None` if the kernel has no such table.
pub(super) fn update_table(name: &str, old: Option<&Table>, new: &Table) -> Vec<Command> {
    let (objects, empty) = (Objects { family: new.family, table: name }, Table::new(new.family, new.purpose));
    let (mut commands, old) = match old {
        Some(old) if !is_redeclared(old, new) => (Vec::new(), old),
        Some(_) => ([delete_table(new.family, name), vec![NfCmd::Add(objects.table())]].concat(), &empty),
        None => (vec![NfCmd::Add(objects.table())], &empty),
    };
    // Rules refer to sets and chains, so old rules go first and new ones last.
    for (name, _) in old.chains.iter().filter(|(name, chain)| new.chains.get(*name) != Some(chain)) {
        commands.push(NfCmd::Flush(FlushObject::Chain(objects.chain(name))));
    }
    for name in old.chains.keys().filter(|name| !new.chains.contains_key(*name)) {
        commands.push(NfCmd::Delete(NfListObject::Chain(objects.chain(name))));
    }
    for (name, set) in old.sets.iter().filter(|(name, _)| !new.sets.contains_key(*name)) {
        commands.push(NfCmd::Delete(NfListObject::Set(objects.set(name, set))));
    }
    for (name, set) in &new.sets {
        objects.update_set(name, old.sets.get(name), set, &mut commands);
    }
    for (name, chain) in new.chains.iter().filter(|(name, _)| !old.chains.contains_key(*name)) {
        commands.push(NfCmd::Add(objects.declared_chain(name, chain)));
    }
    for (name, chain) in new.chains.iter().filter(|(name, chain)| old.chains.get(*name) != Some(chain)) {
        commands.extend(chain.rules.iter().map(|rule| {
            let schema::Chain { family, table, name, .. } = objects.chain(name);
            let rule = schema::Rule { family, table, chain: name, expr: rule.clone().into(), ..<_>::default() };
            NfCmd::Add(NfListObject::Rule(rule))
        }));
    }
    commands
}

/// Whether a set's type or a chain's hook differs. Neither can be changed in place.
fn is_redeclared(old: &Table, new: &Table) -> bool {
    new.sets.iter().any(|(name, set)| old.sets.get(name).is_some_and(|old| old.key != set.key || old.kind != set.kind))
        || new.chains.iter().any(|(name, chain)| old.chains.get(name).is_some_and(|old| old.hook != chain.hook))
}

impl Objects<'_> {
    fn update_set(&self, name: &str, old: Option<&Set>, new: &Set, commands: &mut Vec<Command>) {
        let missing_from = |set: &Set, elements: &[Element]| {
            let missing = elements.iter().filter(|element| set.elements.binary_search(element).is_err());
            Vec::from_iter(missing.map(Expression::from))
        };
        let all = || new.elements.iter().map(Expression::from).collect();
        let added = match old {
            Some(old) if old == new => return,
            Some(old) if new.kind == SetKind::Exact => {
                commands.extend(self.elements(name, missing_from(new, &old.elements)).map(NfCmd::Delete));
                missing_from(old, &new.elements)
            }
            // A new interval may overlap an old one.
            Some(_) => {
                commands.push(NfCmd::Flush(FlushObject::Set(self.set(name, new))));
                all()
            }
            None => {
                commands.push(NfCmd::Add(NfListObject::Set(self.set(name, new))));
                all()
            }
        };
        commands.extend(self.elements(name, added).map(NfCmd::Add));
    }

    fn table(&self) -> NfListObject<'static> {
        NfListObject::Table(schema::Table { family: self.family, name: self.table.to_owned().into(), handle: None })
    }

    fn chain(&self, name: &str) -> schema::Chain<'static> {
        let (table, name) = (self.table.to_owned().into(), name.to_owned().into());
        schema::Chain { family: self.family, table, name, ..<_>::default() }
    }

    fn declared_chain(&self, name: &str, chain: &Chain) -> NfListObject<'static> {
        let mut declared = self.chain(name);
        if let Some((kind, hook, priority)) = chain.hook {
            (declared._type, declared.hook, declared.prio) = (Some(kind), Some(hook), Some(priority));
        }
        NfListObject::Chain(declared)
    }

    fn set(&self, name: &str, set: &Set) -> Box<schema::Set<'static>> {
        let set_type = match set.key[..] {
            [only] => SetTypeValue::Single(only),
            _ => SetTypeValue::Concatenated(set.key.clone().into()),
        };
        let (flags, size, timeout): (&[_], _, _) = match set.kind {
            SetKind::Exact => (&[], None, None),
            SetKind::Intervals => (&[SetFlag::Interval], None, None),
            SetKind::ExpiringIntervals { timeout_seconds } => {
                (&[SetFlag::Interval, SetFlag::Timeout], None, Some(timeout_seconds))
            }
            // nft sets the flag `dynamic` itself when a rule adds to the set.
            SetKind::Dynamic { size, timeout_seconds } => (&[SetFlag::Timeout], Some(size), Some(timeout_seconds)),
        };
        let (table, name) = (self.table.to_owned().into(), name.to_owned().into());
        let flags = (!flags.is_empty()).then(|| HashSet::from_iter(flags.iter().copied()));
        Box::new(schema::Set { family: self.family, table, name, set_type, flags, size, timeout, ..<_>::default() })
    }

    /// `None` if there are none, which nft refuses.
    fn elements(&self, set: &str, elements: Vec<Expression<'static>>) -> Option<NfListObject<'static>> {
        let (table, name) = (self.table.to_owned().into(), set.to_owned().into());
        let object = schema::Element { family: self.family, table, name, elem: elements.into() };
        (!object.elem.is_empty()).then_some(NfListObject::Element(object))
    }
}

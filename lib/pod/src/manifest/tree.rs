//! A document as a tree that remembers its lines.

use std::rc::Rc;

use crate::FieldPath;
use crate::problem::Step;

/// Cheap to clone, so an alias costs no memory.
#[derive(Clone, Debug)]
pub(super) struct Node {
    pub(super) line: usize,
    pub(super) value: Value,
}

#[derive(Clone, Debug)]
pub(super) enum Value {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Rc<str>),
    List(Rc<[Node]>),
    /// Each key once.
    Map(Rc<[Entry]>),
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) key: Rc<str>,
    pub(super) line: usize,
    pub(super) node: Node,
    /// How the entry came to differ from what its author probably meant.
    pub(super) surprise: Option<Rc<str>>,
}

#[derive(Debug)]
pub(super) struct SyntaxError {
    pub(super) line: Option<usize>,
    pub(super) cause: String,
}

impl SyntaxError {
    pub(super) fn at(line: usize, cause: impl Into<String>) -> Self {
        Self { line: Some(line), cause: cause.into() }
    }
}

impl Node {
    pub(super) fn entries(&self) -> &[Entry] {
        if let Value::Map(entries) = &self.value { entries } else { &[] }
    }

    pub(super) fn items(&self) -> &[Node] {
        if let Value::List(items) = &self.value { items } else { &[] }
    }

    /// Of all lists, at any depth.
    pub(super) fn items_within(&self) -> usize {
        let below = self.items().iter().chain(self.entries().iter().map(|entry| &entry.node));
        self.items().len() + below.map(Self::items_within).sum::<usize>()
    }

    pub(super) fn get(&self, key: &str) -> Option<&Node> {
        self.entry(key).map(|entry| &entry.node).filter(|node| !matches!(node.value, Value::Null))
    }

    pub(super) fn text(&self) -> Option<&str> {
        if let Value::Text(text) = &self.value { Some(text) } else { None }
    }

    /// The line of the field, or of the nearest field above it that the document has.
    pub(super) fn line_of(&self, path: &FieldPath) -> usize {
        let (mut node, mut line) = (self, self.line);
        for step in path.steps() {
            let next = match step {
                Step::Name(name) => node.entry(name).map(|entry| (&entry.node, entry.line)),
                Step::Index(index) => node.items().get(*index).map(|item| (item, item.line)),
            };
            let Some(next) = next else { break };
            (node, line) = next;
        }
        line
    }

    fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries().iter().find(|entry| &*entry.key == key)
    }
}

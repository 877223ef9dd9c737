//! A YAML document as a tree with line numbers, and why text cannot be read as one.

use std::rc::Rc;

use super::{MAX_BYTES, MAX_DEPTH, MAX_VALUES};
use crate::FieldPath;
use crate::problem::Segment;

/// Cheap to clone, so an alias costs no memory.
#[derive(Clone, Debug)]
pub(super) struct YamlNode {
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
    List(Rc<[YamlNode]>),
    /// The keys are unique.
    Map(Rc<[Entry]>),
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) key: Rc<str>,
    pub(super) line: usize,
    pub(super) node: YamlNode,
    /// Set if YAML's rules make the entry differ from what its author probably meant.
    pub(super) warning: Option<Rc<str>>,
}

#[derive(Debug)]
pub(super) struct SyntaxError {
    pub(super) line: Option<usize>,
    pub(super) kind: SyntaxErrorKind,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum SyntaxErrorKind {
    #[error("is larger than {} MiB; split it", MAX_BYTES >> 20)]
    FileTooLarge,
    #[error("is not UTF-8; save the file as UTF-8")]
    InvalidUtf8,
    #[error("is broken UTF-16; save the file as UTF-8")]
    InvalidUtf16,
    #[error("has a zero byte; a manifest is YAML or JSON text")]
    ZeroByte,
    #[error("not valid YAML: indent with spaces, not tabs")]
    TabIndent,
    #[error("not valid YAML or JSON at column {column}: {message}")]
    Parser { column: usize, message: String },
    #[error("an alias may not be inside its own anchor")]
    RecursiveAlias,
    #[error("is nested deeper than the limit of {MAX_DEPTH} levels")]
    TooDeep,
    #[error("has more than the limit of {MAX_VALUES} values, with its aliases expanded")]
    TooManyValues,
    #[error("is larger than the limit of {} MiB, with its aliases expanded", MAX_BYTES >> 20)]
    ExpansionTooLarge,
    #[error("a key must be text; if this is a template's {{{{ placeholder }}}}, render it first")]
    CollectionAsKey,
    #[error("the key on line {line} must be text; put it in quotes")]
    InvalidKey { line: usize },
    #[error("the `<<` on line {line} needs a mapping, or a list of mappings")]
    InvalidMerge { line: usize },
    #[error("!!binary needs base64")]
    InvalidBinary,
}

impl SyntaxErrorKind {
    pub(super) fn at(self, line: usize) -> SyntaxError {
        SyntaxError { line: Some(line), kind: self }
    }
}

impl YamlNode {
    pub(super) fn entries(&self) -> &[Entry] {
        if let Value::Map(entries) = &self.value { entries } else { &[] }
    }

    pub(super) fn items(&self) -> &[YamlNode] {
        if let Value::List(items) = &self.value { items } else { &[] }
    }

    /// The number of items in all lists, at any depth.
    pub(super) fn count_items(&self) -> usize {
        let below = self.items().iter().chain(self.entries().iter().map(|entry| &entry.node));
        self.items().len() + below.map(Self::count_items).sum::<usize>()
    }

    pub(super) fn get(&self, key: &str) -> Option<&YamlNode> {
        self.entry(key).map(|entry| &entry.node).filter(|node| !matches!(node.value, Value::Null))
    }

    pub(super) fn text(&self) -> Option<&str> {
        if let Value::Text(text) = &self.value { Some(text) } else { None }
    }

    /// The line of the field, or of the nearest field above it that the document has.
    pub(super) fn line_of(&self, path: &FieldPath) -> usize {
        let (mut node, mut line) = (self, self.line);
        for step in path.segments() {
            let next = match step {
                Segment::Name(name) => node.entry(name).map(|entry| (&entry.node, entry.line)),
                Segment::Index(index) => node.items().get(*index).map(|item| (item, item.line)),
            };
            let Some(next) = next else { break };
            (node, line) = next;
        }
        line
    }

    pub(super) fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries().iter().find(|entry| &*entry.key == key)
    }
}

//! A table of fields for each message, which `build.rs` writes.

pub struct Schema(pub(super) &'static [Field]);

pub(super) struct Field {
    pub(super) name: &'static str,
    pub(super) number: u32,
    pub(super) label: Label,
    pub(super) kind: FieldKind,
    /// As the `.proto` file spells it.
    pub(super) default: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Label {
    Optional,
    Required,
    Repeated,
    /// Repeated entries of `key` and `value`.
    Map,
}

#[derive(Clone, Copy)]
pub(super) enum FieldKind {
    Bool,
    Signed,
    Unsigned,
    Double,
    String,
    Bytes,
    Enum(&'static [(&'static str, i32)]),
    Message(&'static Schema),
}

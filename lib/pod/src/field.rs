//! A cursor over an object's JSON form. It keeps a value and its path together, so a rule cannot report the wrong
//! field.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::Serialize;
use serde_json::Value;

use crate::problem::{nearest, quoted};
use crate::{FieldPath, Problem};

/// An absent field reads as empty, and so does everything below it.
#[derive(Clone)]
pub(crate) struct Field<'a> {
    pub(crate) value: &'a Value,
    pub(crate) path: FieldPath,
    problems: &'a RefCell<Vec<Problem>>,
}

/// A format that a string must have, such as that of a DNS label.
pub(crate) struct TextFormat {
    pub(crate) accepts: fn(&str) -> bool,
    /// The format in words, to follow "must be" in a message.
    pub(crate) rule: &'static str,
}

/// Returns the problems that `rules` report about `object`.
pub(crate) fn collect_problems(object: &impl Serialize, rules: impl FnOnce(&Field)) -> Vec<Problem> {
    let problems = RefCell::default();
    match serde_json::to_value(object) {
        Ok(value) => rules(&Field { value: &value, path: FieldPath::default(), problems: &problems }),
        Err(error) => return vec![Problem { path: FieldPath::default(), cause: error.to_string() }],
    }
    problems.into_inner()
}

impl<'a> Field<'a> {
    pub(crate) fn get(&self, name: &'static str) -> Self {
        Self { value: &self.value[name], path: self.path.name(name), problems: self.problems }
    }

    pub(crate) fn present(&self, name: &'static str) -> Option<Self> {
        self.has(name).then(|| self.get(name))
    }

    /// Kubernetes treats most empty strings and lists as absent.
    pub(crate) fn non_empty(&self, name: &'static str) -> Option<Self> {
        self.present(name).filter(|field| !field.is_empty())
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        !self.value[name].is_null()
    }

    /// The items of the list `name`.
    pub(crate) fn each(&self, name: &'static str) -> impl Iterator<Item = Self> + use<'a> {
        self.get(name).items()
    }

    pub(crate) fn items(&self) -> impl Iterator<Item = Self> + use<'a> {
        let Self { value, path, problems } = self.clone();
        let items = value.as_array().into_iter().flatten().enumerate();
        items.map(move |(index, value)| Self { value, path: path.index(index), problems })
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = (&'a str, Self)> + use<'a> {
        let Self { value, path, problems } = self.clone();
        let entries = value.as_object().into_iter().flatten();
        entries.map(move |(key, value)| (key.as_str(), Self { value, path: path.name(key.clone()), problems }))
    }

    pub(crate) fn text(&self) -> &'a str {
        self.value.as_str().unwrap_or_default()
    }

    pub(crate) fn number(&self) -> Option<i64> {
        self.value.as_i64()
    }

    pub(crate) fn is_true(&self) -> bool {
        self.value == true
    }

    pub(crate) fn is_false(&self) -> bool {
        self.value == false
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.value.is_null() || self.value == "" || self.value.as_array().is_some_and(Vec::is_empty)
    }

    pub(crate) fn fail(&self, cause: impl Into<String>) {
        self.problems.borrow_mut().push(Problem { path: self.path.clone(), cause: cause.into() });
    }

    pub(crate) fn fail_if(&self, is_invalid: bool, cause: impl Display) {
        if is_invalid {
            self.fail(cause.to_string());
        }
    }

    /// The field `name`. Reports a problem if it is absent or empty.
    pub(crate) fn required(&self, name: &'static str) -> Option<Self> {
        let field = self.get(name);
        field.fail_if(field.is_empty(), "is required");
        (!field.is_empty()).then_some(field)
    }

    pub(crate) fn forbid(&self, name: &'static str, when: &str) {
        let field = self.get(name);
        field.fail_if(!field.is_empty(), format_args!("may not be set {when}"));
    }

    /// Exactly one of `names` must be present.
    pub(crate) fn exactly_one_of(&self, names: &[&'static str]) {
        match names.iter().filter(|name| self.has(name)).collect::<Vec<_>>()[..] {
            [] => self.fail(format!("needs one of {}", names.join(", "))),
            [_] => {}
            [first, second, ..] => self.fail(format!("has both {first} and {second}; keep one")),
        }
    }

    /// The items of this list must differ in `key`.
    pub(crate) fn unique_by(&self, key: &'static str) {
        unique(self.items().filter_map(|item| item.non_empty(key)));
    }

    /// Checks `text`, which is this field's key or a part of its value.
    pub(crate) fn check_text(&self, text: &str, syntax: &TextFormat) {
        if !(syntax.accepts)(text) {
            self.fail(format!("{} must be {}", quoted(text), syntax.rule));
        }
    }
}

pub(crate) fn unique<'a>(fields: impl Iterator<Item = Field<'a>>) {
    let mut seen = BTreeSet::new();
    for field in fields.filter(|field| !seen.insert(field.text())) {
        field.fail(format!("{} is used twice; each must be different", quoted(field.text())));
    }
}

/// Rules on one value. An absent field passes them all.
pub(crate) trait Check {
    fn field(&self) -> Option<&Field<'_>>;

    fn must_be(&self, syntax: &TextFormat) {
        if let Some(field) = self.field() {
            field.check_text(field.text(), syntax);
        }
    }

    fn one_of(&self, allowed: &[&str]) {
        let Some(field) = self.field().filter(|field| !allowed.contains(&field.text())) else { return };
        let named: Vec<_> = allowed.iter().copied().filter(|value| !value.is_empty()).collect();
        let guess = nearest(field.text(), named.iter().copied()).map(|guess| format!("; did you mean {guess:?}?"));
        field.fail(format!("{} is not one of {}{}", quoted(field.text()), named.join(", "), guess.unwrap_or_default()));
    }

    fn within(&self, range: RangeInclusive<i64>) {
        let Some((field, number)) = self.field().and_then(|field| Some((field, field.number()?))) else { return };
        match range.into_inner() {
            (min, max) if (min..=max).contains(&number) => {}
            (min, i64::MAX) => field.fail(format!("{number} must be at least {min}")),
            (min, max) => field.fail(format!("{number} must be from {min} to {max}")),
        }
    }

    fn at_least(&self, min: i64) {
        self.within(min..=i64::MAX);
    }
}

impl Check for Field<'_> {
    fn field(&self) -> Option<&Field<'_>> {
        (!self.value.is_null()).then_some(self)
    }
}

impl Check for Option<Field<'_>> {
    fn field(&self) -> Option<&Field<'_>> {
        self.as_ref()
    }
}

//! Declaring a struct of settings, and reading or setting its fields by flag name.

use std::ops::RangeInclusive;

use crate::value::{InvalidValue, Value};

/// Declares a struct of settings, and implements `Default` and [`Settings`] for it.
///
/// A field's name is its flag's, and its doc comment is the help. With no `= DEFAULT`, the type's own default holds.
/// An optional `#[flag(..)]` sets the fields of [`Flag`] that it names; `switch` there makes a flag that takes no
/// value. Nested structs of settings come last, after `flatten:`, and their flags get no prefix.
#[macro_export]
macro_rules! settings {
    (
        $(#![heading = $heading:literal])?
        $(#[$attribute:meta])*
        pub struct $name:ident {
            $(
                $(#[doc = $help:literal])+
                $(#[flag($($option:ident $(= $argument:expr)?),+)])?
                $field:ident: $type:ty $(= $default:expr)?,
            )*
        }
        $(flatten: { $($(#[$group_attribute:meta])* $group:ident: $group_type:ty,)+ })?
    ) => {
        #[derive(Clone, Debug, PartialEq)]
        $(#[$attribute])*
        pub struct $name {
            $(pub $field: $type,)*
            $($($(#[$group_attribute])* pub $group: $group_type,)+)?
        }

        impl Default for $name {
            fn default() -> Self {
                Self {
                    $($field: $crate::settings!(@default $($default)?),)*
                    $($($group: Default::default(),)+)?
                }
            }
        }

        impl $crate::Settings for $name {
            fn flags(&mut self) -> Vec<$crate::Flag<'_>> {
                let mut flags = Vec::new();
                $(
                    #[allow(unused_mut)]
                    let mut flag = $crate::Flag::new(stringify!($field), concat!($($help),+), &mut self.$field);
                    $($($crate::settings!(@option flag.$option $(= $argument)?);)+)?
                    flags.push(flag);
                )*
                $($(flags.extend($crate::Settings::flags(&mut self.$group));)+)?
                $(flags.iter_mut().for_each(|flag| flag.heading = Some($heading));)?
                flags
            }
        }
    };
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
    (@option $flag:ident.switch) => { $flag.value_name = None };
    (@option $flag:ident.$option:ident) => { $flag.$option = true };
    (@option $flag:ident.$option:ident = $argument:expr) => { $flag.$option = Some($argument) };
}

/// A struct that [`settings!`] declares.
pub trait Settings: Clone + Default + 'static {
    fn flags(&mut self) -> Vec<Flag<'_>>;

    /// Sets the field whose flag is `--name`. Returns whether there is one.
    fn set(&mut self, name: &str, text: &str) -> Result<bool, InvalidValue> {
        let Some(mut flag) = self.flags().into_iter().find(|flag| flag.name == name) else { return Ok(false) };
        flag.set(text).map(|()| true)
    }

    /// The defaults, with these flags set. For tests: it panics on a bad name or value.
    fn with_flags(flags: &[(&str, &str)]) -> Self {
        let mut settings = Self::default();
        for (name, text) in flags {
            assert!(matches!(settings.set(name, text), Ok(true)), "--{name}={text}");
        }
        settings
    }
}

type Check = fn(&str) -> Result<(), InvalidValue>;

/// One field of a [`Settings`] struct, and how it is spelt on a command line.
pub struct Flag<'a> {
    /// In kebab case, without the leading dashes.
    pub name: String,
    pub help: &'static str,
    /// The section of `--help` that the flag is listed in.
    pub heading: Option<&'static str>,
    /// By default the type's [`Value::NAME`]. `None` for a switch, which takes no value.
    pub value_name: Option<&'static str>,
    pub is_comma_separated: bool,
    /// The value may begin with `-`.
    pub allows_hyphen: bool,
    /// A boolean may be written `--flag false`, as well as `--flag=false`.
    pub allows_separate_value: bool,
    /// The name of another flag, as is `conflicts_with`.
    pub requires: Option<&'static str>,
    pub conflicts_with: Option<&'static str>,
    pub range: Option<RangeInclusive<i64>>,
    pub check: Option<Check>,
    choices: fn() -> Vec<(&'static str, &'static str)>,
    field: &'a mut dyn Field,
}

impl<'a> Flag<'a> {
    pub fn new<F: Field>(field_name: &str, help: &'static str, field: &'a mut F) -> Self {
        Self {
            name: field_name.replace('_', "-"),
            help: help.trim(),
            heading: None,
            value_name: Some(F::Item::NAME),
            is_comma_separated: false,
            allows_hyphen: false,
            allows_separate_value: false,
            requires: None,
            conflicts_with: None,
            range: None,
            check: None,
            choices: F::Item::choices,
            field,
        }
    }

    /// Replaces the field's value, or appends to a list.
    pub fn set(&mut self, text: &str) -> Result<(), InvalidValue> {
        if let Some(range) = &self.range {
            let value = text.parse()?;
            if !range.contains(&value) {
                return Err(InvalidValue::OutOfRange { value, min: *range.start(), max: *range.end() });
            }
        }
        self.check.map_or(Ok(()), |check| check(text))?;
        if self.is_comma_separated {
            text.split(',').try_for_each(|item| self.field.set(item))
        } else {
            self.field.set(text)
        }
    }

    /// The field as text: no value if it is unset, and one for each item of a list.
    pub fn values(&self) -> Vec<String> {
        self.field.values()
    }

    pub fn is_list(&self) -> bool {
        self.field.is_list()
    }

    /// Every name that the value can have, with its help. Empty if the value is not one of a few names.
    pub fn choices(&self) -> Vec<(&'static str, &'static str)> {
        (self.choices)()
    }
}

/// A [`Value`], an optional one, or a list of them.
pub trait Field {
    type Item: Value
    where
        Self: Sized;

    fn set(&mut self, text: &str) -> Result<(), InvalidValue>;

    fn values(&self) -> Vec<String>;

    fn is_list(&self) -> bool {
        false
    }
}

impl<T: Value> Field for T {
    type Item = T;

    fn set(&mut self, text: &str) -> Result<(), InvalidValue> {
        T::parse(text).map(|value| *self = value)
    }

    fn values(&self) -> Vec<String> {
        vec![self.format()]
    }
}

impl<T: Value> Field for Option<T> {
    type Item = T;

    fn set(&mut self, text: &str) -> Result<(), InvalidValue> {
        T::parse(text).map(|value| *self = Some(value))
    }

    fn values(&self) -> Vec<String> {
        self.iter().map(T::format).collect()
    }
}

impl<T: Value> Field for Vec<T> {
    type Item = T;

    fn set(&mut self, text: &str) -> Result<(), InvalidValue> {
        T::parse(text).map(|value| self.push(value))
    }

    fn values(&self) -> Vec<String> {
        self.iter().map(T::format).collect()
    }

    fn is_list(&self) -> bool {
        true
    }
}

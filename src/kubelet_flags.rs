//! The kubelet's flags, taken by a command that runs no kubelet and hands them to its executors.

use std::collections::BTreeMap;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use mesolet_kubelet::{NodeOptions, Settings};

/// Only those that were given, by name: an executor has its own defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct KubeletFlags(BTreeMap<String, Vec<String>>);

impl Args for KubeletFlags {
    fn augment_args(command: Command) -> Command {
        let command = mesolet_runtime::Options::augment_args(command.next_help_heading("Runtime"));
        Settings::augment_args(NodeOptions::augment_args(command))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for KubeletFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let command = Self::command();
        let given = command.get_arguments().filter_map(|flag| {
            let id = flag.get_id().as_str();
            matches.value_source(id).filter(|source| *source != ValueSource::DefaultValue)?;
            let values = matches.get_raw(id)?.map(|value| value.to_string_lossy().into_owned());
            Some((flag.get_long()?.to_owned(), values.collect()))
        });
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|newer| self.0.extend(newer.0))
    }
}

impl KubeletFlags {
    fn command() -> Command {
        Self::augment_args(Command::new("kubelet").no_binary_name(true).disable_help_flag(true))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(crate) fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)?.pop()
    }

    pub(crate) fn set(&mut self, name: &str, value: String) {
        self.0.insert(name.to_owned(), vec![value]);
    }

    /// An executor's working directory is its sandbox.
    pub(crate) fn make_paths_absolute(&mut self) -> std::io::Result<()> {
        for flag in Self::command().get_arguments() {
            let is_path =
                flag.get_value_names().is_some_and(|names| names.iter().any(|it| it == "DIR" || it == "FILE"));
            let values = flag.get_long().and_then(|name| self.0.get_mut(name)).filter(|_| is_path);
            for value in values.into_iter().flatten().filter(|value| !value.is_empty()) {
                *value = std::path::absolute(&value)?.to_string_lossy().into_owned();
            }
        }
        Ok(())
    }

    /// The executor's own flags, which are fixed when it starts, and the settings that travel with tasks.
    pub(crate) fn split(self) -> (Vec<String>, BTreeMap<String, String>) {
        let live_names = Settings::flag_names();
        let (live, fixed): (Vec<_>, Vec<_>) = self.0.into_iter().partition(|(name, _)| live_names.contains(name));
        let fixed = fixed.iter().flat_map(|(name, values)| values.iter().map(move |value| format!("--{name}={value}")));
        (fixed.collect(), live.into_iter().map(|(name, values)| (name, values.join(","))).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_flags_that_were_given_are_handed_on() {
        let matches = KubeletFlags::command().get_matches_from(["--cgroup-root", "/x", "--allow-privileged"]);
        let (fixed, live) = KubeletFlags::from_arg_matches(&matches).unwrap().split();
        assert_eq!(fixed, ["--cgroup-root=/x"]);
        assert_eq!(live, BTreeMap::from([("allow-privileged".to_owned(), "true".to_owned())]));
    }
}

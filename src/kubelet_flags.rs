//! The kubelet's flags, taken by a command that runs no kubelet and hands them to its executors.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use mesolet_kubelet::{NodeOptions, Settings};
use serde::Deserialize;
use serde_json::Value;

const MAX_SETTINGS_BYTES: u64 = 1 << 20;

/// Only those that were given, by name: an executor has its own defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct KubeletFlags(BTreeMap<String, Vec<String>>);

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct SettingsFile {
    kubelet: Option<BTreeMap<String, Value>>,
}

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

    /// Adds the `kubelet` section of a settings file, where no flag says otherwise.
    pub(crate) fn add_file(&mut self, path: &Path) -> anyhow::Result<()> {
        let read = || {
            let mut text = String::new();
            let mut file = std::io::Read::take(std::fs::File::open(path)?, MAX_SETTINGS_BYTES + 1);
            if std::io::Read::read_to_string(&mut file, &mut text)? as u64 > MAX_SETTINGS_BYTES {
                bail!("it is larger than {MAX_SETTINGS_BYTES} bytes");
            }
            Self::from_settings(&text)
        };
        let from_file = read().with_context(|| format!("--settings {}", path.display()))?;
        self.0 = from_file.0.into_iter().chain(std::mem::take(&mut self.0)).collect();
        Ok(())
    }

    fn from_settings(text: &str) -> anyhow::Result<Self> {
        let file: Option<SettingsFile> = serde_saphyr::from_str(text.trim_start_matches('\u{feff}'))?;
        let known: Vec<_> = Self::command().get_arguments().filter_map(|it| it.get_long().map(str::to_owned)).collect();
        let mut flags = Self::default();
        for (key, value) in file.unwrap_or_default().kubelet.unwrap_or_default() {
            let name = key.replace('_', "-");
            if !known.contains(&name) {
                let likeness = |other: &&String| (strsim::jaro(&name.to_lowercase(), other) * 1000.0) as u32;
                let nearest = known.iter().max_by_key(likeness).filter(|nearest| likeness(nearest) > 800);
                let hint = nearest
                    .map_or("`mesolet scheduler --help` lists them".to_owned(), |it| format!("did you mean {it}?"));
                bail!("kubelet: {key:?} is not a flag that an executor's kubelet takes; {hint}");
            }
            let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
            let values = items.iter().map(|item| match item {
                Value::String(text) => Ok(text.clone()),
                Value::Bool(_) | Value::Number(_) => Ok(item.to_string()),
                _ => bail!("kubelet.{key}: give a value, or a list of values"),
            });
            let one = Self(BTreeMap::from([(name, values.collect::<anyhow::Result<_>>()?)]));
            if let Err(error) = one.check() {
                let text = error.to_string();
                bail!("kubelet.{key}: {}", text.lines().next().unwrap_or_default().trim_start_matches("error: "));
            }
            flags.0.extend(one.0);
        }
        Ok(flags)
    }

    /// As an executor will read them.
    fn check(&self) -> Result<(), clap::Error> {
        let (fixed, live) = self.clone().split();
        Self::command().try_get_matches_from(fixed)?;
        Settings::from_flags(&live).map(drop)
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
    fn a_settings_file_splits_into_executor_flags_and_live_settings() {
        let text =
            "kubelet:\n  max_pods: 7\n  cluster-dns: [10.0.0.1, 10.0.0.2]\n  oom-score-adj: -5\n  runtime: cri\n";
        let (fixed, live) = KubeletFlags::from_settings(text).unwrap().split();
        assert_eq!(fixed, ["--oom-score-adj=-5", "--runtime=cri"]);
        let expected = [("cluster-dns", "10.0.0.1,10.0.0.2"), ("max-pods", "7")];
        assert_eq!(live, expected.map(|(name, value)| (name.to_owned(), value.to_owned())).into());
        for empty in ["", "# nothing\n", "kubelet:\n"] {
            assert_eq!(KubeletFlags::from_settings(empty).unwrap(), KubeletFlags::default());
        }
    }

    #[test]
    fn a_bad_setting_is_named() {
        for (text, expected) in [
            ("kubelet: {maxPods: 7}", "did you mean max-pods?"),
            ("kubelet: {max-pods: many}", "kubelet.max-pods: invalid value 'many'"),
            ("kubelet: {runtime: {a: b}}", "kubelet.runtime: give a value"),
            ("kublet: {}", "kublet"),
        ] {
            let error = KubeletFlags::from_settings(text).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn only_the_flags_that_were_given_are_handed_on() {
        let matches = KubeletFlags::command().get_matches_from(["--cgroup-root", "/x", "--allow-privileged"]);
        let (fixed, live) = KubeletFlags::from_arg_matches(&matches).unwrap().split();
        assert_eq!(fixed, ["--cgroup-root=/x"]);
        assert_eq!(live, BTreeMap::from([("allow-privileged".to_owned(), "true".to_owned())]));
    }
}

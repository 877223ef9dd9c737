//! What may change while a kubelet runs. A change applies to what is started after it.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

#[derive(Clone, Debug, Args)]
#[group(id = "kubelet")]
#[command(next_help_heading = "Kubelet")]
pub struct Settings {
    // First, because clap takes each value out of the matches as it fills in the field.
    #[command(flatten)]
    pub(crate) in_force: InForce,
    /// The most pods that the node runs
    #[arg(long, value_name = "N", default_value_t = 250)]
    pub(crate) max_pods: u64,
    /// The most pods for each core; 0 for no such limit
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(crate) pods_per_core: u64,
    /// How often everything is checked against the runtime, in case an event was missed
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = mesolet_daemon::duration::parse)]
    pub(crate) sync_frequency: Duration,
    /// The longest wait before a crashing container is started again
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = mesolet_daemon::duration::parse)]
    pub(crate) max_container_restart_period: Duration,
    #[command(flatten)]
    pub(crate) spec: crate::spec::Settings,
    #[command(flatten)]
    pub(crate) cluster: crate::cluster::Settings,
    #[command(flatten)]
    pub(crate) cgroups: crate::cgroups::Settings,
    #[command(flatten)]
    pub(crate) images: crate::images::Settings,
    #[command(flatten)]
    pub(crate) logs: crate::logs::Settings,
    #[command(flatten)]
    pub(crate) reclaim: crate::reclaim::Settings,
    #[command(flatten)]
    pub(crate) server: crate::server::Settings,
}

impl Settings {
    /// From flag names, without their dashes, and values. Every flag takes a value, as in `allow-privileged=true`.
    pub fn from_flags(flags: &BTreeMap<String, String>) -> Result<Self, clap::Error> {
        let words = flags.iter().map(|(name, value)| format!("--{name}={value}"));
        Self::from_arg_matches(&Self::command().try_get_matches_from(words)?)
    }

    /// The names that [`Self::from_flags`] knows.
    pub fn flag_names() -> Vec<String> {
        Self::command().get_arguments().filter_map(|flag| Some(flag.get_long()?.to_owned())).collect()
    }

    pub(crate) fn sync_period(&self) -> Duration {
        self.sync_frequency.clamp(Duration::from_millis(100), Duration::from_secs(86_400))
    }

    fn command() -> Command {
        Self::augment_args(Command::new("kubelet").no_binary_name(true).disable_help_flag(true))
    }
}

/// The text of each setting that has a value, defaults included, by its flag.
#[derive(Clone, Debug)]
pub(crate) struct InForce(pub(crate) BTreeMap<String, String>);

impl FromArgMatches for InForce {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let text = |flag: &Arg| {
            let values = matches.try_get_raw(flag.get_id().as_str()).ok()??.map(|value| value.to_string_lossy());
            Some((flag.get_long()?.to_owned(), Vec::from_iter(values).join(",")))
        };
        Ok(Self(Settings::command().get_arguments().filter_map(text).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|newer| self.0.extend(newer.0))
    }
}

impl Args for InForce {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::from_flags(&BTreeMap::new()).expect("every setting has a valid default")
    }
}

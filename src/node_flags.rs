//! Command-line flags for the structs of settings that `mesolet_config` declares.

use std::ops::Deref;

use clap::builder::{PossibleValue, PossibleValuesParser, ValueParser};
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use mesolet_config::{Flag, KubeletConfig, NodeOptions, RuntimeOptions, Settings};
use mesolet_contract::mesos_access::MesosAccessOptions;
use mesolet_contract::{ExecutorOptions, NodeConfig};

/// The settings of the nodes, for a command that hands them to its executors.
#[derive(Args)]
#[group(skip)]
pub(crate) struct NodeFlags {
    #[command(flatten)]
    runtime: Flags<RuntimeOptions>,
    #[command(flatten)]
    node: Flags<NodeOptions>,
    #[command(flatten)]
    kubelet: Flags<KubeletConfig>,
    #[command(flatten)]
    mesos_access: Flags<MesosAccessOptions>,
}

impl NodeFlags {
    pub(crate) fn config(&self) -> NodeConfig {
        let (node, runtime, mesos_access) = (self.node.clone(), self.runtime.clone(), self.mesos_access.clone());
        let executor = ExecutorOptions { node, runtime, mesos_access, ..ExecutorOptions::default() };
        NodeConfig { executor, kubelet: self.kubelet.clone(), json_logs: false }
    }
}

/// Gives each field of `T` a flag. As with clap's own derive, the flag's ID is the field's name.
pub(crate) struct Flags<T>(pub(crate) T);

impl<T> Deref for Flags<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Settings> Args for Flags<T> {
    fn augment_args(command: Command) -> Command {
        command.args(T::default().flags().iter().map(arg::<T>))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Settings> FromArgMatches for Flags<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut settings = T::default();
        for mut flag in settings.flags() {
            for text in matches.get_raw(&id(&flag.name)).into_iter().flatten() {
                flag.set(&text.to_string_lossy()).map_err(|error| clap::Error::raw(ErrorKind::InvalidValue, error))?;
            }
        }
        Ok(Self(settings))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|newer| *self = newer)
    }
}

fn id(flag_name: &str) -> String {
    flag_name.replace('-', "_")
}

fn arg<T: Settings>(flag: &Flag) -> Arg {
    let arg = Arg::new(id(&flag.name)).long(flag.name.clone()).help(flag.help).help_heading(flag.heading);
    let arg = flag.requires.into_iter().fold(arg, |arg, other| arg.requires(id(other)));
    let arg = arg.conflicts_with_all(flag.conflicts_with.map(id));
    let Some(value_name) = flag.value_name else { return arg.action(ArgAction::SetTrue) };
    let arg = arg
        .value_name(value_name)
        .value_parser(value_parser::<T>(flag))
        .default_values(flag.values())
        .action(if flag.is_list() { ArgAction::Append } else { ArgAction::Set })
        .value_delimiter(flag.is_comma_separated.then_some(','))
        .allow_negative_numbers(true)
        .allow_hyphen_values(flag.allows_hyphen);
    match value_name {
        "BOOL" => arg.num_args(0..=1).default_missing_value("true").require_equals(!flag.allows_separate_value),
        _ => arg,
    }
}

/// Checks a value while clap can still name the flag in the error.
fn value_parser<T: Settings>(flag: &Flag) -> ValueParser {
    let choices = flag.choices();
    if choices.is_empty() {
        let name = flag.name.clone();
        return ValueParser::new(move |text: &str| T::default().set(&name, text));
    }
    let choice =
        |(name, help): (&'static str, &'static str)| PossibleValue::new(name).help((!help.is_empty()).then_some(help));
    PossibleValuesParser::new(choices.into_iter().map(choice)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse<T: Args + FromArgMatches>(args: &str) -> T {
        let command = T::augment_args(Command::new("mesolet").no_binary_name(true));
        T::from_arg_matches(&command.get_matches_from(args.split_whitespace())).unwrap()
    }

    #[test]
    fn with_no_flag_every_setting_has_its_default() {
        assert_eq!(parse::<NodeFlags>("").config(), NodeConfig::default());
        assert_eq!(parse::<Flags<ExecutorOptions>>("").0, ExecutorOptions::default());
    }

    #[test]
    fn only_the_flags_that_were_given_are_sent_to_executors() {
        let config = parse::<NodeFlags>("--cgroup-root /x --allow-privileged").config();
        assert_eq!(config.executor_args(), ["--cgroup-root=/x"]);
        let sent = mesolet_contract::EncodedKubeletConfig::encode(1, &config.kubelet).flags;
        assert_eq!(Vec::from_iter(sent), [("allow-privileged".to_owned(), "true".to_owned())]);
    }

    #[test]
    fn every_option_survives_the_trip_to_an_executor() {
        let args = "--suicide-timeout=1m --disconnect-timeout=2m --hang-timeout=3m --temporary-root \
            --api-server=https://a --kubelet-port=9 --bind-timeout=4m --root-dir=/r --pod-logs-dir=/p \
            --container-logs-dir=/l --node-ip=10.0.0.1 --cgroup-root=/g --oom-score-adj=-5 --runtime=cri \
            --docker-endpoint=/d --container-runtime-endpoint=/c --pod-infra-container-image=i --cgroup-driver=systemd \
            --network-plugin=cni --cni-conf-dir=/e --cni-bin-dir=/a --cni-bin-dir=/b --pod-cidr=10.1.0.0/24 \
            --await-pod-cidr --hairpin-mode=none --network-plugin-mtu=1400 --run-proxy=false --proxy-path=/p \
            --proxy-mode=nftables --proxy-healthz-port=1 --proxy-logv=2 --proxy-arg=--a=b,c --conntrack-max-per-core=3 \
            --conntrack-tcp-timeout-established=4h --conntrack-tcp-timeout-close-wait=5m --install-routes=false \
            --close-mesos=false --mesos-ports=1,2 --mesos-access-namespaces=a --mesos-access-namespaces=b";
        for args in [args, "--sweep --hostname-override=n"] {
            let config = NodeConfig { executor: parse::<Flags<_>>(args).0, ..NodeConfig::default() };
            assert_eq!(config.executor_args(), Vec::from_iter(args.split_whitespace()));
        }
    }
}

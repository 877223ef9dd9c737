//! The scheduler's settings as `doctor` knows them: those given to it, then a running scheduler's, then the defaults.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::Context;
use clap::builder::Resettable::Reset;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use mesolet_console::doctor::{ClusterCheck, MesosAccess, NodeCheck, leader_settings};
use mesolet_console::{ConsoleClient, Login};
use mesolet_scheduler::ExecutorSource;

use crate::framework::{Credentials, NAME_THE_MASTER};
use crate::node_flags::Flags;

/// The flags that `--help` shows, besides the credentials.
const SHOWN: [&str; 6] = ["settings", "master", "kubeconfig", "role", "framework-name", "namespace"];
/// Never taken from a running scheduler: whoever answers there must not choose which files are read, and sent.
const CREDENTIALS: [&str; 8] = [
    "principal",
    "secret-file",
    "agent-principal",
    "agent-secret-file",
    "allow-plaintext-credentials",
    "ca-file",
    "cert-file",
    "key-file",
];

/// By flag name. The values of a repeated flag are joined with commas, as at `/configz`.
#[derive(Default)]
pub(super) struct Settings {
    given: BTreeMap<String, String>,
    running: BTreeMap<String, String>,
    defaults: BTreeMap<String, String>,
}

fn flags_of<T: Args>() -> Command {
    T::augment_args(Command::new("mesolet").no_binary_name(true))
}

impl Args for Settings {
    fn augment_args(command: Command) -> Command {
        let make_optional = |flag: &Arg| {
            let name = flag.get_long().unwrap_or_default();
            let flag =
                flag.clone().required(false).required_unless_present(Reset).help_heading("The scheduler's flags");
            if CREDENTIALS.contains(&name) { flag } else { flag.requires(Reset).hide(!SHOWN.contains(&name)) }
        };
        let flags = flags_of::<crate::scheduler::Options>();
        command.args(flags.get_arguments().map(|flag| make_optional(flag).display_order(usize::MAX)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Settings {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut settings = Self::default();
        for flag in flags_of::<crate::scheduler::Options>().get_arguments() {
            let id = flag.get_id().as_str();
            let Some((name, values)) = flag.get_long().zip(matches.get_raw(id)) else { continue };
            let is_default = matches.value_source(id) == Some(ValueSource::DefaultValue);
            let layer = if is_default { &mut settings.defaults } else { &mut settings.given };
            layer.insert(name.to_owned(), Vec::from_iter(values.map(|value| value.to_string_lossy())).join(","));
        }
        // The role may have been given as the earlier scheduler's list.
        if let (Some(given), Some(role)) = (settings.given.get_mut("role"), matches.get_one::<String>("role")) {
            given.clone_from(role);
        }
        Ok(settings)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|newer| *self = newer)
    }
}

impl Settings {
    fn get(&self, name: &str) -> Option<&str> {
        let running = self.running.get(name).filter(|_| !CREDENTIALS.contains(&name));
        self.given.get(name).or(running).or(self.defaults.get(name)).map(String::as_str)
    }

    fn text(&self, name: &str) -> String {
        self.get(name).unwrap_or_default().to_owned()
    }

    fn parsed<T: FromStr<Err: std::error::Error + Send + Sync + 'static>>(
        &self,
        name: &str,
    ) -> anyhow::Result<Option<T>> {
        self.get(name).map(str::parse).transpose().with_context(|| format!("--{name}"))
    }

    /// Parses one of the scheduler's groups of flags from these settings.
    fn group<T: Args + FromArgMatches>(&self) -> anyhow::Result<T> {
        let command = flags_of::<T>();
        let args = Vec::from_iter(command.get_arguments().filter_map(|flag| {
            let (name, value) = flag.get_long().and_then(|name| Some((name, self.get(name)?)))?;
            match flag.get_action().takes_values() {
                true => Some(format!("--{name}={value}")),
                false => (value == "true").then(|| format!("--{name}")),
            }
        }));
        Ok(T::from_arg_matches(&command.try_get_matches_from(args)?)?)
    }

    fn framework_name(&self) -> &str {
        self.get("framework-name").unwrap_or("mesolet")
    }

    pub(super) fn names_a_cluster(&self) -> bool {
        self.given.contains_key("master") || self.given.contains_key("kubeconfig")
    }

    /// Returns whether `KUBECONFIG` names one.
    pub(super) fn take_kubeconfig_from_environment(&mut self) -> bool {
        let listed = std::env::var("KUBECONFIG").unwrap_or_default();
        let first = listed.split(':').find(|path| !path.is_empty());
        self.given.extend(first.map(|path| ("kubeconfig".to_owned(), path.to_owned())));
        first.is_some()
    }

    /// Reads the settings of the scheduler at `address`; or, with `find` and no `--master`, of the kubeconfig's leader.
    pub(super) async fn read_from_scheduler(
        &mut self,
        address: Option<&str>,
        login: Login,
        find: bool,
    ) -> anyhow::Result<()> {
        self.running = match (address, self.given.get("kubeconfig")) {
            (Some(address), _) => {
                let named = self.given.contains_key("master");
                anyhow::ensure!(named || !find || !self.group::<Credentials>()?.has_secret(), NAME_THE_MASTER);
                ConsoleClient::new(address, login)?.settings().await?
            }
            (None, Some(path)) if find && !self.given.contains_key("master") => {
                leader_settings(Path::new(path), &self.text("namespace"), self.framework_name(), login).await
            }
            _ => return Ok(()),
        };
        Ok(())
    }

    pub(super) fn cluster_check(&self) -> anyhow::Result<ClusterCheck> {
        let network: Flags<mesolet_config::ClusterNetworkOptions> = self.group()?;
        let owned = |name| self.get(name).map(str::to_owned);
        let (listen, advertise) = (self.parsed::<std::net::SocketAddr>("fetch-listen")?, owned("fetch-advertise"));
        let fixed = listen.filter(|address| address.port() != 0 && !address.ip().is_unspecified());
        let has_manifests = self.get("pods").or(self.get("static-pods")).is_some();
        let node = NodeCheck {
            runtime: self.group::<Flags<_>>()?.0,
            // With a master alone, a node is checked for the more demanding use.
            cluster: self.get("kubeconfig").is_some() || !has_manifests,
            api_server: owned("advertise-api-server"),
            executor_path: owned("executor-path"),
            fetch_from: advertise.clone().or(fixed.map(|address| address.to_string())),
            run_proxy: network.run_proxy,
            proxy_path: network.proxy_path.clone(),
            ..NodeCheck::default()
        };
        let client = self.group::<Credentials>()?.settings().map_err(|error| format!("{error:#}").into());
        Ok(ClusterCheck {
            mesos: MesosAccess { masters: self.parsed("master")?, client, agent: None, node_ports: None },
            framework_name: self.framework_name().to_owned(),
            role: self.text("role"),
            use_gpu_agents: self.get("use-gpu-agents") == Some("true"),
            agent_selector: self.parsed("agent-selector")?.unwrap_or_default(),
            executor_source: match &node.executor_path {
                Some(path) => ExecutorSource::Installed(path.clone()),
                None => ExecutorSource::Served { listen, advertise, helpers: Vec::new() },
            },
            kubeconfig: self.given.get("kubeconfig").map(PathBuf::from),
            namespace: self.text("namespace"),
            proxy_rights: network.needs_proxy_rights(),
            of_running_scheduler: !self.running.is_empty(),
            probe: None,
            node,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_running_scheduler_fills_in_all_but_files_and_what_was_given() {
        let mut settings =
            Settings::from_arg_matches(&flags_of::<Settings>().get_matches_from(["--role=mine"])).unwrap();
        let running = [("role", "theirs"), ("master", "m"), ("runtime", "cri"), ("run-proxy", "false"), ("later", "1")];
        let files = [("principal", "p"), ("secret-file", "/absent"), ("kubeconfig", "/k")];
        settings.running = running.into_iter().chain(files).map(|(name, value)| (name.into(), value.into())).collect();
        let check = settings.cluster_check().unwrap();
        assert_eq!((check.role.as_str(), check.namespace.as_str(), check.kubeconfig), ("mine", "kube-system", None));
        assert!(check.mesos.masters.is_some() && check.mesos.client.unwrap().auth.is_none());
        assert!(check.node.cluster && !check.node.run_proxy && check.node.runtime.runtime.is_some());
    }
}

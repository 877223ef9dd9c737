//! `mesolet doctor`: checks a node or a scheduler's host, and prints each finding with its fix.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::Resettable::Reset;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use mesolet_config::{Choice, PodNetworkMode, ProxyMode};
use mesolet_console::doctor::{self, ClusterCheck, Finding, MesosAccess, NodeCheck, PortRange, Report, Severity};
use mesolet_console::{ConsoleClient, Login, leader};
use mesolet_daemon::duration;
use mesolet_pod::printable;
use mesolet_proto::detect::Endpoint;
use mesolet_proto::v1::FrameworkId;
use mesolet_scheduler::{ExecutorSource, PolicyEnforcement};

use crate::flags::flags_of;
use crate::framework::{Credentials, NAME_THE_MASTER};
use crate::node_flags::Flags;
use crate::operator::{Cluster, LoginFiles};
use crate::output::{LineKind, has_colours};
use crate::scheduler;

/// A finding names this many agents, and counts the rest.
const AGENTS_NAMED: usize = 3;
/// The flags that `--help` shows, besides the credentials.
const SHOWN: [&str; 6] = ["settings", "master", "kubeconfig", "role", "framework-name", "namespace"];

#[derive(clap::Args)]
#[group(id = "doctor")]
#[command(after_help = "It takes every other flag of `mesolet scheduler` too.", args = scheduler_flags())]
pub(crate) struct Options {
    /// Check this machine as a node [default: if no master, kubeconfig or scheduler is named]
    #[arg(long = "node")]
    as_node: bool,
    /// The --listen address of a running scheduler, whose settings are checked
    #[arg(long = "scheduler", value_name = "URL")]
    running: Option<String>,
    #[command(flatten)]
    login: LoginFiles,
    /// Run a short task on each agent, which fetches the executor and checks its node
    #[arg(long, conflicts_with = "as_node")]
    probe: bool,
    /// How long to wait for those tasks
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration::parse)]
    probe_timeout: Duration,
    /// The node's Mesos agent [default: port 5051 of this machine]
    #[arg(long, value_name = "URL")]
    agent: Option<Endpoint>,
    /// The API server's NodePorts [default: from its static pod or its process, else 30000-32767]
    #[arg(long, value_name = "RANGE")]
    service_node_port_range: Option<PortRange>,
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"])]
    output: String,
    /// What a probe runs
    #[arg(long, value_name = "PLAN", hide = true)]
    as_task: Option<String>,
}

pub(crate) fn run(options: Options, matches: &ArgMatches) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if let Some(target) = &options.as_task {
        let target = serde_json::from_str(target).context("--as-task")?;
        let report = runtime.block_on(doctor::check_node(&target, None));
        _ = writeln!(io::stdout(), "{}", serde_json::to_string(&report)?);
        return Ok(ExitCode::SUCCESS);
    }
    let json = options.output == "json";
    let (what, report) = runtime.block_on(check(options, Settings::new(matches)))?;
    // A DNS lookup that timed out must not delay the exit.
    runtime.shutdown_background();
    let coloured = has_colours(io::stdout());
    let text = if json { serde_json::to_string_pretty(&report)? } else { text(what, &report, coloured) };
    _ = writeln!(io::stdout(), "{text}");
    Ok(if report.count(Severity::Failure) == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn check(options: Options, mut settings: Settings) -> Result<(&'static str, Report)> {
    let login = options.login.read()?;
    let Options { as_node, running, probe, probe_timeout, agent, service_node_port_range, .. } = options;
    let names_cluster =
        running.is_some() || ["master", "kubeconfig"].into_iter().any(|it| settings.given.contains_key(it));
    let of_cluster = !as_node && (names_cluster || settings.take_kubeconfig_from_environment());
    anyhow::ensure!(of_cluster || !probe, "--probe needs a cluster; give --settings, --master or --kubeconfig");
    settings.read_from_scheduler(running.as_deref(), login, of_cluster).await?;
    let mut target = settings.cluster_check()?;
    (target.mesos.agent, target.mesos.node_ports) = (agent, service_node_port_range);
    target.probe = probe.then_some(probe_timeout);
    Ok(match of_cluster {
        true => ("The cluster, from this machine", doctor::check_cluster(&target).await),
        false => ("This machine as a node", doctor::check_node(&target.node, Some(&target.mesos)).await),
    })
}

fn text(what: &str, report: &Report, coloured: bool) -> String {
    let mut lines = Vec::new();
    for Finding { check, status, agents, message, fix } in &report.findings {
        let (label, kind) = match status {
            Severity::Ok => ("ok", LineKind::Step),
            Severity::Unknown => ("unknown", LineKind::Note),
            Severity::Warning => ("warning", LineKind::Warning),
            Severity::Failure => ("FAILURE", LineKind::Error),
        };
        let label = kind.paint(&format!("{label:>7}"), coloured);
        let subject = match agents.split_at(agents.len().min(AGENTS_NAMED)) {
            ([], _) => String::new(),
            (all, []) => format!("{}: ", all.join(", ")),
            (some, rest) => format!("{} and {} more: ", some.join(", "), rest.len()),
        };
        lines.push(format!("{label}  {}", printable(&format!("{check:<14}  {subject}{message}"))));
        lines.extend(fix.iter().map(|fix| format!("{:25}fix: {}", "", printable(fix))));
    }
    let [failures, warnings, unknown] =
        [Severity::Failure, Severity::Warning, Severity::Unknown].map(|it| report.count(it));
    lines.push(format!("\n{what}: failures {failures}, warnings {warnings}, unknown {unknown}."));
    lines.join("\n")
}

/// These are never taken from a running scheduler: whoever answers there must not choose which files are read and sent.
fn is_credential(name: &str) -> bool {
    static CREDENTIALS: LazyLock<Command> = LazyLock::new(flags_of::<Credentials>);
    CREDENTIALS.get_arguments().any(|flag| flag.get_long() == Some(name))
}

/// The scheduler's settings as `doctor` knows them: those given to it, then a running scheduler's, then the defaults.
///
/// They are kept by flag name, with a repeated flag's values joined by commas, because that is the released format of
/// `/configz`. Only the flags that a check needs are parsed: the scheduler may be another release, and
/// [`scheduler::Options`] would reject its other values, or the lack of `--master`.
#[derive(Default)]
struct Settings {
    given: BTreeMap<String, String>,
    running: BTreeMap<String, String>,
    defaults: BTreeMap<String, String>,
    framework_id: Option<FrameworkId>,
}

/// The scheduler's flags, made optional.
fn scheduler_flags() -> Vec<Arg> {
    let make_optional = |flag: &Arg| {
        let name = flag.get_long().unwrap_or_default();
        let flag = flag.clone().required(false).required_unless_present(Reset).help_heading("The scheduler's flags");
        if is_credential(name) { flag } else { flag.requires(Reset).hide(!SHOWN.contains(&name)) }
    };
    flags_of::<scheduler::Options>().get_arguments().map(|flag| make_optional(flag).display_order(usize::MAX)).collect()
}

impl Settings {
    fn new(matches: &ArgMatches) -> Self {
        let mut settings = Self::default();
        settings.defaults.insert("framework-name".to_owned(), "mesolet".to_owned());
        for (name, values, is_default) in scheduler::flag_values(matches) {
            let layer = if is_default { &mut settings.defaults } else { &mut settings.given };
            layer.insert(name, values.join(","));
        }
        settings
    }

    fn get(&self, name: &str) -> Option<&str> {
        let running = self.running.get(name).filter(|_| !is_credential(name));
        self.given.get(name).or(running).or(self.defaults.get(name)).map(String::as_str)
    }

    fn text(&self, name: &str) -> String {
        self.get(name).unwrap_or_default().to_owned()
    }

    fn parsed<T: FromStr<Err: Error + Send + Sync + 'static>>(&self, name: &str) -> Result<Option<T>> {
        self.get(name).map(str::parse).transpose().with_context(|| format!("--{name}"))
    }

    /// Parses one of the scheduler's groups of flags from these settings.
    fn group<T: Args + FromArgMatches>(&self) -> Result<T> {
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

    /// Returns whether `KUBECONFIG` names a file.
    fn take_kubeconfig_from_environment(&mut self) -> bool {
        let listed = std::env::var("KUBECONFIG").unwrap_or_default();
        let first = listed.split(':').find(|path| !path.is_empty());
        self.given.extend(first.map(|path| ("kubeconfig".to_owned(), path.to_owned())));
        first.is_some()
    }

    /// Reads the settings of the scheduler at `address`; or, with `find` and no `--master`, of the kubeconfig's leader.
    async fn read_from_scheduler(&mut self, address: Option<&str>, login: Login, find: bool) -> Result<()> {
        let names_master = self.given.contains_key("master");
        if let Some(address) = address {
            anyhow::ensure!(names_master || !find || !self.group::<Credentials>()?.has_secret(), NAME_THE_MASTER);
            let scheduler = ConsoleClient::new(address, login)?;
            self.running = scheduler.flags().await?;
            self.framework_id =
                scheduler.status().await.ok().and_then(|it| it.overview.framework.id).map(FrameworkId::new);
        } else if find
            && (!names_master || self.given.contains_key("kubeconfig"))
            && let Ok(Some(cluster)) = Cluster::open(self.given.get("kubeconfig").map(Path::new)).await
        {
            let (namespace, name) = (self.text("namespace"), self.text("framework-name"));
            let record = leader::read_record(cluster.api, &namespace, &name).await.unwrap_or_default();
            self.framework_id = record.framework.clone();
            // The scheduler's default is the network that the cluster has had.
            let pod_network = match record.policy_enforcement {
                Some(PolicyEnforcement::LeftToCni) => Some(PodNetworkMode::Cni),
                Some(PolicyEnforcement::Enforced | PolicyEnforcement::TurnedOff) => Some(PodNetworkMode::Mesolet),
                Some(PolicyEnforcement::RuntimeNetwork) | None => None,
            };
            let pod_network = pod_network.filter(|_| !self.given.contains_key("network-plugin"));
            self.defaults.extend(pod_network.map(|mode| ("pod-network".to_owned(), mode.name().to_owned())));
            if names_master {
                return Ok(());
            }
            self.running = leader::flags(&record, login).await;
            // Secrets go to the master, so take its address from the API server, not from whoever answers on the port.
            self.running.remove("master");
            self.running.extend(record.master.map(|master| ("master".to_owned(), master)));
        }
        Ok(())
    }

    fn cluster_check(&self) -> Result<ClusterCheck> {
        let network: Flags<mesolet_config::ClusterNetworkOptions> = self.group()?;
        let owned = |name| self.get(name).map(str::to_owned);
        let (listen, advertise) = (self.parsed::<std::net::SocketAddr>("fetch-listen")?, owned("fetch-advertise"));
        let fixed_listen = listen.filter(|address| address.port() != 0 && !address.ip().is_unspecified());
        let has_manifests = self.get("pods").or(self.get("static-pods")).is_some();
        let node = NodeCheck {
            runtime: self.group::<Flags<_>>()?.0,
            // With neither manifests nor a kubeconfig, assume an API server, which demands more of a node.
            cluster: self.get("kubeconfig").is_some() || !has_manifests,
            api_server: owned("advertise-api-server"),
            executor_path: owned("executor-path"),
            fetch_from: advertise.clone().or(fixed_listen.map(|address| address.to_string())),
            run_proxy: network.run_proxy,
            proxy_needs_nft: network.run_proxy && network.proxy_mode == ProxyMode::Nftables,
            network_policy: network.network_policy,
            close_mesos: self.get("close-mesos") != Some("false"),
            proxy_path: network.proxy_path.clone(),
            ..NodeCheck::default()
        };
        let served = ExecutorSource::Served { listen, advertise, helpers: Vec::new() };
        let client = self.group::<Credentials>()?.settings().map_err(|error| format!("{error:#}").into());
        Ok(ClusterCheck {
            mesos: MesosAccess { masters: self.parsed("master")?, client, agent: None, node_ports: None },
            framework_name: self.text("framework-name"),
            framework_id: self.framework_id.clone(),
            role: self.text("role"),
            use_gpu_agents: self.get("use-gpu-agents") == Some("true"),
            use_remote_agents: self.get("use-remote-agents") == Some("true"),
            agent_selector: self.parsed("agent-selector")?.unwrap_or_default(),
            executor_source: node.executor_path.clone().map_or(served, ExecutorSource::Installed),
            kubeconfig: self.given.get("kubeconfig").map(PathBuf::from),
            namespace: self.text("namespace"),
            network_features: mesolet_scheduler::NetworkFeatures::new(
                &node.runtime.network,
                &network,
                self.get("load-balancers") != Some("false"),
            ),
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
    fn many_agents_are_counted_and_control_characters_are_escaped() {
        let agents = ["a", "b", "c", "d", "e"].map(str::to_owned).into();
        let (message, fix) = ("red\x1b[31m\nok".into(), Some("so\r".into()));
        let findings = vec![Finding { check: "cni".into(), status: Severity::Failure, agents, message, fix }];
        let text = text("It", &Report { version: 1, findings }, false);
        assert!(text.starts_with(r"FAILURE  cni             a, b, c and 2 more: red\u{1b}[31m\nok"), "{text}");
        assert!(text.ends_with("fix: so\\r\n\nIt: failures 1, warnings 0, unknown 0."), "{text}");
    }

    #[test]
    fn a_running_scheduler_fills_in_all_but_files_and_what_was_given() {
        let mut settings =
            Settings::new(&Command::new("").args(scheduler_flags()).get_matches_from(["", "--role=mine"]));
        let running = [("role", "theirs"), ("master", "m"), ("runtime", "cri"), ("run-proxy", "false"), ("later", "1")];
        let files = [("principal", "p"), ("secret-file", "/absent"), ("token-file", "/absent"), ("kubeconfig", "/k")];
        settings.running = running.into_iter().chain(files).map(|(name, value)| (name.into(), value.into())).collect();
        let check = settings.cluster_check().unwrap();
        assert_eq!((check.role.as_str(), check.namespace.as_str(), check.kubeconfig), ("mine", "kube-system", None));
        assert!(check.mesos.masters.is_some() && check.mesos.client.unwrap().auth.is_none());
        assert!(check.node.cluster && !check.node.run_proxy && check.node.runtime.runtime.is_some());
    }
}

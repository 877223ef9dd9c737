//! `mesolet doctor`: checks a node or a scheduler's host, and prints each finding with its fix.

mod settings;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use mesolet_console::doctor::{Finding, PortRange, Report, Severity, check_cluster, check_node};
use mesolet_daemon::duration;
use mesolet_pod::printable;
use mesolet_proto::detect::Endpoint;

use self::settings::Settings;
use crate::operator::LoginFiles;
use crate::progress::colours_allowed;

const AGENTS_NAMED: usize = 3;

#[derive(clap::Args)]
#[group(id = "doctor")]
#[command(after_help = "It takes every other flag of `mesolet scheduler` too.")]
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
    #[command(flatten)]
    settings: Settings,
}

pub(crate) fn run(options: Options) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if let Some(target) = &options.as_task {
        let target = serde_json::from_str(target).context("--as-task")?;
        _ = writeln!(io::stdout(), "{}", serde_json::to_string(&runtime.block_on(check_node(&target, None)))?);
        return Ok(ExitCode::SUCCESS);
    }
    let json = options.output == "json";
    let (what, report) = runtime.block_on(check(options))?;
    // A DNS lookup that timed out must not delay the exit.
    runtime.shutdown_background();
    let coloured = io::stdout().is_terminal() && colours_allowed();
    let text = if json { serde_json::to_string_pretty(&report)? } else { text(what, &report, coloured) };
    _ = writeln!(io::stdout(), "{text}");
    Ok(if report.count(Severity::Failure) == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn check(options: Options) -> anyhow::Result<(&'static str, Report)> {
    let login = options.login.read()?;
    let Options { as_node, running, probe, probe_timeout, agent, service_node_port_range, mut settings, .. } = options;
    let named = running.is_some() || settings.names_a_cluster();
    let of_cluster = !as_node && (named || settings.take_kubeconfig_from_environment());
    anyhow::ensure!(of_cluster || !probe, "--probe needs a cluster; give --settings, --master or --kubeconfig");
    settings.read_from_scheduler(running.as_deref(), login, of_cluster).await?;
    let mut target = settings.cluster_check()?;
    (target.mesos.agent, target.mesos.node_ports) = (agent, service_node_port_range);
    target.probe = probe.then_some(probe_timeout);
    Ok(match of_cluster {
        true => ("The cluster, from this machine", check_cluster(&target).await),
        false => ("This machine as a node", check_node(&target.node, Some(&target.mesos)).await),
    })
}

fn text(what: &str, report: &Report, coloured: bool) -> String {
    let mut lines = Vec::new();
    for Finding { check, status, agents, message, fix } in &report.findings {
        let (label, colour) = match status {
            Severity::Ok => ("ok", 32),
            Severity::Unknown => ("unknown", 36),
            Severity::Warning => ("warning", 33),
            Severity::Failure => ("FAILURE", 31),
        };
        let label = if coloured { format!("\x1b[1;{colour}m{label:>7}\x1b[0m") } else { format!("{label:>7}") };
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
}

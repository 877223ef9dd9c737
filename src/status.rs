//! `mesolet status`: the framework, its agents and its pods, on one screen.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::process::ExitCode;
use std::time::Duration;

use mesolet_console::ConsoleClient;
use mesolet_console::report::{AgentReport, AgentState, Overview, PodReport, Shares, StatusReport};
use mesolet_daemon::duration;

use crate::flags::Format;
use crate::operator::{Cluster, Target};
use crate::output::{self, Row, Style, age, columns, field, plain, table};

const AGENTS_SHOWN: usize = 20;
const BAR_WIDTH: usize = 10;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
#[group(id = "status")]
pub(crate) struct Options {
    /// The form of the output. With --watch, JSON is one line at a time
    #[arg(short, long, value_name = "FORMAT", value_enum, default_value_t = Format::Text)]
    output: Format,
    /// Show it again and again, through a change of leader too
    #[arg(short, long)]
    watch: bool,
    /// How often --watch looks
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = duration::parse)]
    interval: Duration,
    /// List every agent, and not just 20
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    target: Target,
}

/// Exits with 1 unless the scheduler is subscribed.
pub(crate) async fn run(options: Options) -> anyhow::Result<ExitCode> {
    let cluster = options.target.cluster().await?;
    if options.watch {
        return watch(&options, cluster.as_ref()).await.map(|()| ExitCode::SUCCESS);
    }
    let scheduler = options.target.scheduler(cluster.as_ref()).await?;
    let (status, rollout) = tokio::try_join!(scheduler.status(), scheduler.rollout())?;
    let shown = match options.output {
        Format::Text => render(&status, rollout, options.all),
        Format::Json => serde_json::to_string_pretty(&status)? + "\n",
    };
    output::write(io::stdout(), &shown)?;
    Ok(if status.overview.framework.subscribed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn watch(options: &Options, cluster: Option<&Cluster>) -> anyhow::Result<()> {
    let (mut client, mut last_error): (Option<ConsoleClient>, _) = (None, String::new());
    let (before, after) = if output::is_screen(io::stdout()) { (CLEAR_SCREEN, "") } else { ("", "\n") };
    loop {
        let fetch = async {
            let scheduler = match client.take() {
                Some(scheduler) => scheduler,
                None => options.target.scheduler(cluster).await?,
            };
            let answers = tokio::try_join!(scheduler.status(), scheduler.rollout());
            // After a failure the scheduler is looked up again, since the leader may have changed.
            anyhow::Ok(answers.inspect(|_| client = Some(scheduler))?)
        };
        match fetch.await {
            Ok((status, rollout)) => {
                last_error.clear();
                let shown = match options.output {
                    Format::Text => format!("{before}{}{after}", render(&status, rollout, options.all)),
                    Format::Json => serde_json::to_string(&status)? + "\n",
                };
                if !output::write(io::stdout(), &shown)? {
                    return Ok(());
                }
            }
            Err(error) if error.to_string() == last_error => {}
            Err(error) => {
                last_error = error.to_string();
                eprintln!("mesolet: {last_error}; trying again");
            }
        }
        tokio::time::sleep(options.interval.max(SHORTEST_INTERVAL)).await;
    }
}

fn render(status: &StatusReport, rollout: BTreeMap<String, usize>, all: bool) -> String {
    let StatusReport { overview, agents, troubled } = status;
    let mut parts = vec![columns(&summary(overview, rollout))];
    if !agents.is_empty() {
        let mut agents = Vec::from_iter(agents);
        agents.sort_by_key(|agent| (agent.state, agent.not_ready.is_none()));
        let hidden = agents.split_off(if all { agents.len() } else { agents.len().min(AGENTS_SHOWN) }).len();
        let listed =
            table(&["NODE", "STATE", "PODS", "CPUS", "MEMORY", "EXECUTOR"], agents.iter().copied().map(agent_row));
        let more = if hidden > 0 { format!("and {hidden} more; --all lists them\n") } else { String::new() };
        parts.push(format!("{listed}{more}{}\n", Style::Faint.paint("# mesolet   + other frameworks   . free")));
        let why = |agent: &&AgentReport| Some(vec![plain(&agent.node), (Style::Warning, agent.not_ready.clone()?)]);
        let not_ready = Vec::from_iter(agents.iter().filter_map(why));
        if !not_ready.is_empty() {
            parts.push(table(&["NOT READY", "WHY"], not_ready.into_iter()));
        }
    }
    if let Some(first) = troubled.first() {
        let rows = troubled.iter().map(|PodReport { name, diagnosis, .. }| {
            vec![plain(name), (Style::of(diagnosis.state), diagnosis.state.to_string()), plain(&diagnosis.message)]
        });
        let table = table(&["POD", "STATE", "WHY"], rows);
        let all: usize = overview.pods.iter().filter(|(state, _)| state.needs_attention()).map(|it| it.1).sum();
        let more = if all > troubled.len() { format!("and {} more. ", all - troubled.len()) } else { String::new() };
        parts.push(format!("{table}{}\n", Style::Faint.paint(&format!("{more}For a fix: mesolet why {}", first.name))));
    }
    parts.join("\n")
}

fn summary(overview: &Overview, rollout: BTreeMap<String, usize>) -> Vec<Row> {
    let Overview { framework, leader, resources, .. } = overview;
    let id = framework.id.as_deref().unwrap_or("no ID yet");
    let version = framework.mesos_version.as_ref().map(|version| format!(", version {version}")).unwrap_or_default();
    let master = match framework.subscribed {
        true => plain(format!("{}{version}, subscribed", framework.master)),
        false => (Style::Bad, format!("{}, NOT SUBSCRIBED: no pod is placed", framework.master)),
    };
    let shares = |it: Shares, amount: fn(f64) -> String| {
        let [total, mesolet, others, free] = [it.total, it.mesolet, it.others, it.free].map(amount);
        format!("{total}: {mesolet} mesolet, {others} other frameworks, {free} free")
    };
    let executors = overview.executors.iter().map(|(version, count)| (format!("of version {version}"), *count));
    let (executors, uptime) = (BTreeMap::from_iter(executors), age(leader.since, overview.time));
    let mut rows = vec![
        field("Framework", plain(format!("{} ({id}), role {}", framework.name, framework.role))),
        field("Master", master),
        field("Leader", plain(format!("{}, version {}, for {uptime}", leader.host, leader.version))),
        field("Dashboard", plain(&leader.dashboard)),
        field("Agents", plain(format_counts(&overview.agent_states))),
        field("Executors", plain(format_counts(&executors))),
        field("Pods", plain(format_counts(&overview.pods))),
        field("CPUs", plain(shares(resources.cpus, cores))),
        field("Memory", plain(shares(resources.mem, memory))),
    ];
    if rollout.keys().any(|state| state != "current" && state != "unknown") {
        let advice = if rollout.contains_key("needsRestart") { "; see `mesolet node restart`" } else { "" };
        rows.push(field("Upgrade", (Style::Warning, format_counts(&rollout) + advice)));
    }
    rows.extend(overview.problem.clone().map(|problem| field("Warning", (Style::Warning, problem))));
    rows
}

/// As in `3 running, 1 pending`, the largest count first.
fn format_counts(counts: &BTreeMap<impl Display, usize>) -> String {
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let parts = Vec::from_iter(counts.iter().map(|(what, count)| format!("{count} {what}")));
    if parts.is_empty() { "none".to_owned() } else { parts.join(", ") }
}

fn agent_row(agent: &AgentReport) -> Row {
    let used = |it: Shares, amount: fn(f64) -> String| {
        format!("{} {}/{}", bar(it), amount(it.mesolet + it.others), amount(it.total))
    };
    let style = match agent.state {
        AgentState::Active => Style::Good,
        AgentState::Unreachable | AgentState::Disconnected => Style::Bad,
        _ => Style::Warning,
    };
    let executor = agent.executor.as_ref().map_or("none", |_| agent.executor_version.as_deref().unwrap_or("unknown"));
    let (cpus, mem) = (plain(used(agent.resources.cpus, cores)), plain(used(agent.resources.mem, memory)));
    vec![plain(&agent.node), (style, agent.state.to_string()), plain(agent.pods), cpus, mem, plain(executor)]
}

/// A share above zero fills at least one cell of the bar.
fn bar(shares: Shares) -> String {
    let marks = |amount: f64| ((amount / shares.total * BAR_WIDTH as f64).round() as usize).max((amount > 0.0).into());
    let ours = marks(shares.mesolet).min(BAR_WIDTH);
    let others = marks(shares.others).min(BAR_WIDTH - ours);
    format!("[{}{}{}]", "#".repeat(ours), "+".repeat(others), ".".repeat(BAR_WIDTH - ours - others))
}

fn cores(amount: f64) -> String {
    ((amount * 1000.0).round() / 1000.0).to_string()
}

fn memory(mebibytes: f64) -> String {
    match mebibytes / 1024.0 {
        ..1.0 => format!("{mebibytes:.0}Mi"),
        gibibytes => format!("{}Gi", (gibibytes * 10.0).round() / 10.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_keeps_its_width_whatever_the_shares() {
        let bar = |total, mesolet, others| bar(Shares { total, mesolet, others, free: 0.0 });
        assert_eq!(bar(10.0, 0.1, 5.0), "[#+++++....]");
        assert_eq!(bar(0.0, 0.0, 0.0), "[..........]");
        assert_eq!(bar(0.0, 1.0, 1.0), "[##########]");
    }
}

//! `mesolet why`: one pod's timeline, why it is not running, and what would fix that; or, with `--to`, whether it may
//! connect somewhere.

mod connection;

use std::io;
use std::process::ExitCode;

use anyhow::Context;
use jiff::Timestamp;
use mesolet_console::connection::Destination;
use mesolet_console::report::{Diagnosis, TimelineEntry, WhyReport};
use mesolet_pod::NamespacedName;

use crate::flags::Format;
use crate::operator::{Target, parse_name};
use crate::output::{self, Row, Style, age, columns, field, plain, table};

#[derive(clap::Args)]
#[group(id = "why")]
pub(crate) struct Options {
    /// NAME, or NAMESPACE/NAME
    #[arg(value_parser = parse_pod)]
    pod: (Option<String>, String),
    /// The pod's namespace [default: the kubeconfig's, or default]
    #[arg(short, long, value_name = "NAME", value_parser = parse_name)]
    namespace: Option<String>,
    /// Say which NetworkPolicies let the pod connect to this, or stop it: [NAMESPACE/]POD, service/[NAMESPACE/]NAME or
    /// an IP address, with an optional :PORT or :PORT/PROTOCOL
    #[arg(long, value_name = "DESTINATION")]
    to: Option<Destination>,
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", value_enum, default_value_t = Format::Text)]
    output: Format,
    #[command(flatten)]
    target: Target,
}

/// Also accepts `pod/NAME`, as `kubectl get -o name` prints it.
fn parse_pod(text: &str) -> anyhow::Result<(Option<String>, String)> {
    let text = text.strip_prefix("pod/").unwrap_or(text);
    match text.split_once('/') {
        Some((namespace, name)) => Ok((Some(parse_name(namespace)?), parse_name(name)?)),
        None => Ok((None, parse_name(text)?)),
    }
}

pub(crate) async fn run(options: Options) -> anyhow::Result<ExitCode> {
    let Options { pod: (from_argument, name), namespace, to, output, target } = options;
    let cluster = target.cluster().await?;
    let from_kubeconfig = cluster.as_ref().map(|cluster| cluster.namespace.clone());
    let namespace = from_argument.or(namespace).or(from_kubeconfig).unwrap_or_else(|| "default".to_owned());
    let pod = NamespacedName { namespace, name };
    let shown = if let Some(to) = to {
        let cluster =
            cluster.context("--to reads policies from an API server; set KUBECONFIG, or give --kubeconfig")?;
        let leader = target.leader_record(&cluster).await;
        let report = mesolet_console::connection::ask(cluster.api, &pod, &to, leader).await?;
        match output {
            Format::Text => connection::render(&report),
            Format::Json => serde_json::to_string_pretty(&report)? + "\n",
        }
    } else {
        let scheduler = target.scheduler(cluster.as_ref()).await;
        let why = mesolet_console::why::ask(&pod, scheduler, cluster.map(|cluster| cluster.api)).await?;
        match output {
            Format::Text => render(&why, Timestamp::now()),
            Format::Json => serde_json::to_string_pretty(&why)? + "\n",
        }
    };
    output::write(io::stdout(), &shown)?;
    Ok(ExitCode::SUCCESS)
}

fn render(WhyReport { pod, timeline, notes, .. }: &WhyReport, now: Timestamp) -> String {
    let (Diagnosis { state, cause, message, fixes }, style) = (&pod.diagnosis, Style::of(pod.diagnosis.state));
    let mut fields = vec![field("Pod", plain(&pod.name)), field("State", (style, state.to_string()))];
    if pod.cpus > 0.0 {
        fields.push(field("Asks", plain(format!("{} cpus, {} MiB", pod.cpus, pod.mem))));
    }
    if let Some(task) = &pod.task {
        if let Some(held) = task.holds {
            let note = "since its task keeps the size that it was launched with";
            fields.push(field("Holds", plain(format!("{} cpus, {} MiB, {note}", held.cpus, held.mem))));
        }
        fields.push(field("Node", plain(&task.node)));
        fields.push(field("Task", plain(format!("{} ({})", task.id, task.state.as_deref().unwrap_or("ended")))));
    }
    let stages = Vec::from_iter(pod.start.stages().map(|(stage, seconds)| format!("{stage} {seconds:.2}s")));
    fields.extend((!stages.is_empty()).then(|| field("Start", plain(stages.join(", ")))));
    fields.extend(notes.iter().map(|note| field("Note", (Style::Warning, note.clone()))));

    let mut parts = vec![columns(&fields)];
    if !timeline.is_empty() {
        parts.push(table(&["AGO", "FROM", "WHAT", ""], timeline.iter().map(|entry| timeline_row(entry, now))));
    }
    let fixes = fixes.iter().enumerate().map(|(index, fix)| field(if index == 0 { "Fix" } else { "" }, plain(fix)));
    let reason = field("Why", (style, format!("{} [{cause}]", one_line(message))));
    parts.push(columns(&Vec::from_iter([reason].into_iter().chain(fixes))));
    parts.join("\n")
}

fn timeline_row(entry: &TimelineEntry, now: Timestamp) -> Row {
    let container = entry.container.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
    let repeats = match (entry.count, age(entry.first, entry.time).as_str()) {
        (..=1, _) => String::new(),
        (count, "0s") => format!(" ({count} times)"),
        (count, span) => format!(" ({count} times in {span})"),
    };
    vec![
        (Style::Faint, age(entry.time, now)),
        (Style::Faint, entry.source.to_string()),
        (if entry.warning { Style::Warning } else { Style::Plain }, entry.reason.clone()),
        (Style::Plain, format!("{container}{}{repeats}", one_line(&entry.message)).trim().to_owned()),
    ]
}

/// A probe's output may have several lines.
fn one_line(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

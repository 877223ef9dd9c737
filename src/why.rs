//! `mesolet why`: one pod's timeline, what holds it up, and what would fix that.

use std::process::ExitCode;

use jiff::Timestamp;
use mesolet_pod::PodName;
use mesolet_scheduler::operator::{Entry, Why};

use crate::operator::text::{self, Ink, Row, age, columns, heading};
use crate::operator::{Format, Target, block_on};

const LONGEST_NAME: usize = 253;

#[derive(clap::Args)]
#[group(id = "why")]
pub(crate) struct Options {
    /// NAME, or NAMESPACE/NAME
    #[arg(value_parser = pod)]
    pod: (Option<String>, String),
    /// The pod's namespace [default: the kubeconfig's, or default]
    #[arg(short, long, value_name = "NAME", value_parser = name)]
    namespace: Option<String>,
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", value_enum, default_value_t = Format::Text)]
    output: Format,
    #[command(flatten)]
    target: Target,
}

fn name(text: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '.';
    let valid = text.starts_with(char::is_alphanumeric) && text.len() <= LONGEST_NAME && text.chars().all(allowed);
    valid.then(|| text.to_owned()).ok_or("a name is made of lower-case letters, digits, - and .")
}

/// Also as `kubectl get -o name` prints it.
fn pod(text: &str) -> Result<(Option<String>, String), &'static str> {
    match text.strip_prefix("pod/").unwrap_or(text).split_once('/') {
        Some((namespace, rest)) => Ok((Some(name(namespace)?), name(rest)?)),
        None => Ok((None, name(text.strip_prefix("pod/").unwrap_or(text))?)),
    }
}

pub(crate) fn run(Options { pod: (in_name, name), namespace, output, target }: Options) -> anyhow::Result<ExitCode> {
    let why = block_on(async {
        let cluster = target.cluster().await?;
        let scheduler = target.scheduler(cluster.as_ref()).await;
        let (api, usual) = cluster.map(|cluster| (cluster.api, cluster.namespace)).unzip();
        let namespace = in_name.or(namespace).or(usual).unwrap_or_else(|| "default".to_owned());
        Ok(mesolet_scheduler::why::ask(&PodName { namespace, name }, scheduler, api).await?)
    })?;
    text::show(&match output {
        Format::Text => describe(&why, Timestamp::now()),
        Format::Json => serde_json::to_string_pretty(&why)? + "\n",
    })?;
    Ok(ExitCode::SUCCESS)
}

fn describe(Why { pod, timeline, notes, .. }: &Why, now: Timestamp) -> String {
    let row = |name: &str, ink, text: String| vec![(Ink::Bold, name.to_owned()), (ink, text)];
    let said = &pod.diagnosis;
    let mut facts =
        vec![row("Pod", Ink::Plain, pod.name.to_string()), row("State", Ink::of(said.state), said.state.to_string())];
    if pod.cpus > 0.0 {
        facts.push(row("Asks", Ink::Plain, format!("{} cpus, {} MiB", pod.cpus, pod.mem)));
    }
    if let Some(task) = &pod.task {
        facts.push(row("Node", Ink::Plain, task.node.clone()));
        facts.push(row("Task", Ink::Plain, format!("{} ({})", task.id, task.state.as_deref().unwrap_or("ended"))));
    }
    let stages = Vec::from_iter(pod.start.stages().map(|(stage, seconds)| format!("{stage} {seconds:.2}s")));
    facts.extend((!stages.is_empty()).then(|| row("Start", Ink::Plain, stages.join(", "))));
    facts.extend(notes.iter().map(|note| row("Note", Ink::Doubtful, note.clone())));

    let mut parts = vec![columns(&facts)];
    if !timeline.is_empty() {
        let rows = timeline.iter().map(|entry| timeline_row(entry, now));
        parts.push(columns(&Vec::from_iter([heading(&["AGO", "FROM", "WHAT", ""])].into_iter().chain(rows))));
    }
    let fixes = said
        .fixes
        .iter()
        .enumerate()
        .map(|(place, fix)| row(if place == 0 { "Fix" } else { "" }, Ink::Plain, fix.clone()));
    let verdict = row("Why", Ink::of(said.state), format!("{} [{}]", one_line(&said.message), said.cause));
    parts.push(columns(&Vec::from_iter([verdict].into_iter().chain(fixes))));
    parts.join("\n")
}

fn timeline_row(entry: &Entry, now: Timestamp) -> Row {
    let container = entry.container.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
    let repeats = match (entry.count, age(entry.first, entry.time).as_str()) {
        (..=1, _) => String::new(),
        (count, "0s") => format!(" ({count} times)"),
        (count, span) => format!(" ({count} times in {span})"),
    };
    vec![
        (Ink::Faint, age(entry.time, now)),
        (Ink::Faint, entry.source.to_string()),
        (if entry.warning { Ink::Doubtful } else { Ink::Plain }, entry.reason.clone()),
        (Ink::Plain, format!("{container}{}{repeats}", one_line(&entry.message)).trim().to_owned()),
    ]
}

/// A probe's output has lines of its own.
fn one_line(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

//! Samples as a table of ratios.

use serde_json::{Value, json};

use crate::{BATCH, FLEETS, Measure, Results, Side};

pub(crate) struct Row {
    pub(crate) name: &'static str,
    pub(crate) unit: &'static str,
    pub(crate) mesolet: f64,
    pub(crate) upstream: Option<f64>,
    floor: Option<f64>,
}

/// By nearest rank, so the 99th of fewer than a hundred samples is the slowest.
fn percentile(results: &Results, side: Side, measure: Measure, percent: usize) -> Option<f64> {
    let mut samples = results.get(&(side, measure))?.clone();
    samples.sort_by(f64::total_cmp);
    Some(samples[(samples.len() * percent).div_ceil(100) - 1])
}

pub(crate) fn rows(results: &Results) -> Vec<Row> {
    let row = |name, unit, measure, percent| {
        // Upstream has no cold node; its warm one is the peer.
        let theirs = if measure == Measure::ReadyWhenCold { Measure::Ready } else { measure };
        Some(Row {
            name,
            unit,
            mesolet: percentile(results, Side::Mesolet, measure, percent)?,
            upstream: percentile(results, Side::Upstream, theirs, percent),
            floor: percentile(results, Side::Floor, measure, percent),
        })
    };
    let per_pod = |name, count| {
        row(name, "ms", Measure::AllReady(count), 50).map(|row| Row { mesolet: row.mesolet / count as f64, ..row })
    };
    [
        row("create to Ready", "ms", Measure::Ready, 50),
        row("create to Ready, p99", "ms", Measure::Ready, 99),
        row("with 3 init containers", "ms", Measure::ReadyAfterInits, 50),
        row("exit to Succeeded", "ms", Measure::Succeeded, 50),
        row("delete to gone", "ms", Measure::Gone, 50),
        row("first pod, with no executor", "ms", Measure::ReadyWhenCold, 50),
        row("100 pods to Ready", "ms", Measure::AllReady(BATCH), 50),
        row("CPU to start each of them", "ms", Measure::StartingCpu(BATCH), 50),
        row("memory with 100 pods", "MiB", Measure::Memory, 50),
        row("CPU with 100 idle pods", "millicores", Measure::IdleCpu, 50),
        row("CPU with 100 probes a second", "millicores", Measure::ProbingCpu, 50),
        row("API requests for a pod's life", "", Measure::Requests, 50),
        row("scheduler CPU a pod, 5,000 nodes", "µs", Measure::PlacingCpu(FLEETS[1]), 50),
        row("scheduler memory, 5,000 nodes", "MiB", Measure::SchedulerMemory(FLEETS[1]), 50),
        row("scheduler CPU a pod, 500 nodes", "µs", Measure::PlacingCpu(FLEETS[0]), 50),
        per_pod("a pod, of 25 at once", 25),
        per_pod("a pod, of 250 at once", 250),
        row("CPU to start each of 25", "ms", Measure::StartingCpu(25), 50),
        row("CPU to start each of 250", "ms", Measure::StartingCpu(250), 50),
        row("memory as 250 pods have started", "MiB", Measure::MemoryAtOnce(250), 50),
    ]
    .into_iter()
    .flatten()
    .collect()
}

pub(crate) fn format_number(value: f64) -> String {
    if value < 10.0 { format!("{value:.1}") } else { format!("{value:.0}") }
}

/// In Markdown.
pub(crate) fn table(rows: &[Row]) -> String {
    let line = |row: &Row| {
        let peer = |peer: Option<f64>| {
            peer.map_or("|".to_owned(), |it| format!("{} | {:.2}", format_number(it), row.mesolet / it))
        };
        let unit = if row.unit.is_empty() { String::new() } else { format!(", {}", row.unit) };
        format!(
            "| {}{unit} | {} | {} | {} |\n",
            row.name,
            format_number(row.mesolet),
            peer(row.upstream),
            peer(row.floor)
        )
    };
    let head = "| measure | mesolet | upstream | ratio | floor | ratio |\n|---|--:|--:|--:|--:|--:|\n".to_owned();
    [head].into_iter().chain(rows.iter().map(line)).collect()
}

/// The median time from the request to the end of each stage, in Markdown.
pub(crate) fn stages(results: &Results) -> String {
    let mut stages = Vec::from_iter(results.keys().filter_map(|&(side, measure)| match measure {
        Measure::Stage(name) => Some((name, percentile(results, side, measure, 50)?)),
        _ => None,
    }));
    stages.sort_by(|a, b| a.1.total_cmp(&b.1));
    let lines = stages.iter().map(|(name, time)| {
        let cold = percentile(results, Side::Mesolet, Measure::ColdStage(name), 50);
        format!("| {name} | {time:.0} | {} |\n", cold.map(format_number).unwrap_or_default())
    });
    ["| stage | ms from the request | with no executor |\n|---|--:|--:|\n".to_owned()]
        .into_iter()
        .chain(lines)
        .collect()
}

pub(crate) fn json(rows: &[Row], results: &Results) -> Value {
    let row = |Row { name, unit, mesolet, upstream, floor }: &Row| json!({"name": name, "unit": unit, "mesolet": mesolet, "upstream": upstream, "floor": floor});
    let samples = results.iter().map(|((side, measure), samples)| (format!("{side:?} {measure:?}"), json!(samples)));
    json!({"rows": Value::from_iter(rows.iter().map(row)), "samples": Value::from_iter(samples)})
}

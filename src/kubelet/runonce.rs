//! `mesolet kubelet --runonce`.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::ExitCode;

use mesolet_daemon::duration;
use mesolet_kubelet::{Node, NodeBuilder, PodReport, RunningNode, Stage};
use mesolet_pod::{PodExt, printable};
use mesolet_podsource::{PodChange, SourceMerger, Update};

use super::sources::Sources;
use super::{Options, kubelet_parts};
use crate::shutdown;

/// The reasons for waiting that every container has at first.
const STARTING: [&str; 2] = ["ContainerCreating", "PodInitializing"];

pub(super) async fn run(options: &Options, node: Node, sources: Sources) -> anyhow::Result<ExitCode> {
    let stop = shutdown::on_signals()?;
    let (kubelet, _senders) = kubelet_parts(options, node, &sources).await?;
    let RunningNode { kubelet, updates, .. } = &NodeBuilder { kubelet, server: None, network: None }.start().await?;
    let mut reports = kubelet.reports();
    let (mut awaited, mut errors, mut merge) = (BTreeMap::new(), Vec::new(), SourceMerger::new([]));
    for (source, contents) in sources.read_once().await? {
        contents.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        errors.extend(contents.errors);
        let snapshot = Update::Snapshot(contents.pods);
        // The kubelet's own merge will decide the same.
        for change in merge.apply(source, snapshot.clone()) {
            match change {
                PodChange::Upsert(_, bundle) => _ = awaited.insert(bundle.uid().clone(), bundle.pod().full_name()),
                PodChange::NameConflict(conflict) => errors.push(conflict.to_string()),
                _ => {}
            }
        }
        updates.send((source, snapshot)).await?;
    }
    errors.iter().for_each(|error| eprintln!("error: {error}"));

    let (mut all_good, mut orphans_removed) = (errors.is_empty(), false);
    let watch = async {
        while !awaited.is_empty() {
            let report = tokio::select! {
                report = reports.next() => report,
                error = kubelet.failure() => return Err(error),
            };
            let Some(outcome) = outcome(&report) else { continue };
            let Some(name) = awaited.remove(&report.uid) else { continue };
            all_good &= matches!(outcome, Outcome::Good(_));
            let (Outcome::Good(text) | Outcome::Bad(text)) = outcome;
            _ = writeln!(std::io::stdout(), "{name}: {}", printable(&text));
        }
        tokio::select! {
            () = kubelet.orphans_removed() => orphans_removed = true,
            error = kubelet.failure() => return Err(error),
        }
        Ok(())
    };
    let when = match stop.run_until_cancelled(tokio::time::timeout(options.runonce_timeout, watch)).await {
        Some(Ok(Err(failure))) => return Err(failure.into()),
        Some(_) => format!("after {}", duration::format(options.runonce_timeout)),
        None => "when interrupted".to_owned(),
    };
    for name in awaited.values() {
        _ = writeln!(std::io::stdout(), "{name}: not started {when}");
    }
    if awaited.is_empty() && !orphans_removed {
        eprintln!("error: pods that no manifest names any more were still being removed {when}");
    }
    kubelet.detach().await;
    Ok(if all_good && orphans_removed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// With the text to print.
enum Outcome {
    Good(String),
    Bad(String),
}

/// `None` while the pod is still starting.
fn outcome(report: &PodReport) -> Option<Outcome> {
    let status = &report.status;
    let joined = |words: &[Option<&str>]| words.iter().flatten().copied().collect::<Vec<_>>().join(": ");
    let containers = || status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let problem = containers().find_map(|container| {
        let (state, name) = (container.state.as_ref()?, &container.name);
        if let Some(exit) = state.terminated.as_ref().filter(|exit| exit.exit_code != 0) {
            return Some(joined(&[
                Some(&format!("container {name} exited with {}", exit.exit_code)),
                exit.reason.as_deref(),
            ]));
        }
        let waiting = state.waiting.as_ref()?;
        let reason = waiting.reason.as_deref().filter(|reason| !STARTING.contains(reason))?;
        Some(joined(&[Some(&format!("container {name}")), Some(reason), waiting.message.as_deref()]))
    });
    let phase = status.phase.as_deref();
    match phase {
        // A finished pod's volumes and ports would otherwise stay behind.
        _ if report.stage > Stage::Running && report.stage < Stage::Reclaimed => None,
        Some("Succeeded") => Some(Outcome::Good("Succeeded".to_owned())),
        Some("Failed") => Some(Outcome::Bad(joined(&[
            phase,
            status.reason.as_deref(),
            status.message.as_deref(),
            problem.as_deref(),
        ]))),
        _ if problem.is_some() => Some(Outcome::Bad(joined(&[phase, problem.as_deref()]))),
        Some("Running") if containers().all(|it| it.state.as_ref().is_some_and(|state| state.waiting.is_none())) => {
            Some(Outcome::Good("Running".to_owned()))
        }
        _ => None,
    }
}

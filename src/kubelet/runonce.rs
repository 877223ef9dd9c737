//! `mesolet kubelet --runonce`.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::ExitCode;

use mesolet_daemon::duration;
use mesolet_kubelet::{LocalNode, NodeBuilder, PodReport, RunningNode, Stage};
use mesolet_pod::{PodExt, printable};
use mesolet_podsource::{PodChange, SourceMerger, Update};

use super::sources::Sources;
use super::{Options, kubelet_parts};
use crate::shutdown;

/// The waiting reasons of a container that is starting normally.
const STARTING: [&str; 2] = ["ContainerCreating", "PodInitializing"];

pub(super) async fn run(options: &Options, node: LocalNode, sources: Sources) -> anyhow::Result<ExitCode> {
    let stop = shutdown::on_signals()?;
    let (kubelet, _senders) = kubelet_parts(options, node, &sources).await?;
    let RunningNode { kubelet, updates, .. } =
        &NodeBuilder { kubelet, server: None, network: None, protection: None }.start().await?;
    let mut reports = kubelet.reports();
    let (mut awaited, mut errors, mut merge) = (BTreeMap::new(), Vec::new(), SourceMerger::new([]));
    for (source, contents) in sources.read_once().await? {
        contents.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        errors.extend(contents.errors);
        let snapshot = Update::Snapshot(contents.pods);
        // Merge the sources as the kubelet will, to learn which pods it accepts.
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
            let report = reports.next().await;
            let Some((is_good, text)) = outcome(&report) else { continue };
            let Some(name) = awaited.remove(&report.uid) else { continue };
            all_good &= is_good;
            _ = writeln!(std::io::stdout(), "{name}: {}", printable(&text));
        }
        kubelet.orphans_removed().await;
        orphans_removed = true;
    };
    let when = tokio::select! {
        error = kubelet.failure() => return Err(error.into()),
        ended = stop.run_until_cancelled(tokio::time::timeout(options.runonce_timeout, watch)) => match ended {
            Some(_) => format!("after {}", duration::format(options.runonce_timeout)),
            None => "when interrupted".to_owned(),
        },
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

/// Whether the pod has started well, and the text to print. `None` while it is still starting.
fn outcome(report: &PodReport) -> Option<(bool, String)> {
    let status = &report.status;
    let joined = |words: &[Option<&str>]| words.iter().flatten().copied().collect::<Vec<_>>().join(": ");
    let containers = || status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let problem = containers().find_map(|container| {
        let (state, name) = (container.state.as_ref()?, &container.name);
        if let Some(exit) = state.terminated.as_ref().filter(|exit| exit.exit_code != 0) {
            let exited = format!("container {name} exited with {}", exit.exit_code);
            return Some(joined(&[Some(&exited), exit.reason.as_deref()]));
        }
        let waiting = state.waiting.as_ref()?;
        let reason = waiting.reason.as_deref().filter(|reason| !STARTING.contains(reason))?;
        Some(joined(&[Some(&format!("container {name}")), Some(reason), waiting.message.as_deref()]))
    });
    let (phase, reason, problem) = (status.phase.as_deref(), status.reason.as_deref(), problem.as_deref());
    let none_waits = containers().all(|it| it.state.as_ref().is_some_and(|state| state.waiting.is_none()));
    match phase {
        // A finished pod's volumes and ports would otherwise stay behind.
        _ if report.stage > Stage::Running && report.stage < Stage::Released => None,
        Some("Succeeded") => Some((true, "Succeeded".to_owned())),
        Some("Failed") => Some((false, joined(&[phase, reason, status.message.as_deref(), problem]))),
        _ if problem.is_some() => Some((false, joined(&[phase, problem]))),
        Some("Running") if none_waits => Some((true, "Running".to_owned())),
        _ => None,
    }
}

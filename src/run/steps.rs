//! Turns one task's events and status updates into progress lines, and shows nothing twice.
//!
//! Both come from the executor in released formats, which like Kubernetes's have only a reason and a message. So an
//! image's name, a pull's duration, a back-off's length and why a container is stopped are read from the message, which
//! has the upstream kubelet's wording. That decides only which line is shown, never how the run ends.

use std::collections::BTreeMap;

use mesolet_contract::{ContainerRole, ContainerState, ContainerSummary, StatusUpdate};
use mesolet_proto::v1::TaskState;

use super::event::Step;
use super::outcome::fatal_wait;

const MAX_DEFERRED: usize = 16;

#[derive(Default)]
pub(super) struct StepTracker {
    containers: BTreeMap<String, Shown>,
    ready: bool,
    unreachable: bool,
    last_warning: String,
    /// Warnings from before any container started. They are dropped if the pod is refused, whose status says the same.
    deferred: Vec<String>,
}

/// What has been shown of one container.
#[derive(Default)]
struct Shown {
    starts: u32,
    /// How many of its runs are known to have ended.
    exits: u32,
    /// The restart count and text of the last line about its waiting state, so that the line is not repeated.
    waiting: String,
}

impl StepTracker {
    pub(super) fn has_started(&self) -> bool {
        self.containers.values().any(|shown| shown.starts > 0)
    }

    /// Skips the events that the container's state describes better.
    pub(super) fn handle_event(
        &mut self,
        container: Option<&str>,
        warning: bool,
        reason: &str,
        message: &str,
    ) -> Option<(Step, String)> {
        let quoted = || message.split('"').nth(1).unwrap_or(message).to_owned();
        match (reason, container) {
            ("Pulling", _) => Some((Step::Pull, quoted())),
            ("Pulled", _) if !message.contains("already present") => {
                let took = message.split_once("\" in ").and_then(|(_, rest)| rest.split(' ').next());
                let text = took.map_or_else(quoted, |took| format!("{} in {took}", quoted()));
                Some((Step::Pulled { image: quoted() }, text))
            }
            ("Started", Some(name)) => {
                let shown = self.containers.entry(name.to_owned()).or_default();
                shown.starts += 1;
                Some(match shown.starts - 1 {
                    0 => (Step::Start, format!("container {name}")),
                    restarts => (Step::Restart, format!("container {name} (restart {restarts})")),
                })
            }
            ("Killing", Some(name)) if message.starts_with("Stopping container") => {
                Some((Step::Stop, format!("container {name}")))
            }
            ("Killing" | "SandboxChanged", _) => Some((Step::Stop, message.to_owned())),
            // Ignored fields were warned of before the launch, with their file and line.
            ("Failed" | "BackOff" | "InspectFailed" | "ErrImageNeverPull" | "IgnoredField", _) => None,
            // With no API server there is no cluster DNS to miss.
            ("MissingClusterDNS", _) => None,
            _ if !warning => None,
            _ => {
                let text = container.map_or_else(|| message.to_owned(), |name| format!("container {name}: {message}"));
                let text = format!("{text} ({reason})");
                let is_new = std::mem::replace(&mut self.last_warning, text.clone()) != text;
                if is_new && container.is_none() && !self.has_started() && self.deferred.len() < MAX_DEFERRED {
                    self.deferred.push(text);
                    return None;
                }
                is_new.then_some((Step::Warning, text))
            }
        }
    }

    pub(super) fn take_deferred(&mut self) -> Vec<(Step, String)> {
        self.deferred.drain(..).map(|text| (Step::Warning, text)).collect()
    }

    /// Statuses and events arrive separately. Returns the exits that must be shown before a container's start: those
    /// of init containers, and of its own previous run.
    pub(super) fn exits_before_start(&mut self, name: &str, latest: &StatusUpdate) -> Vec<(Step, String)> {
        let starts = self.containers.get(name).map_or(0, |shown| shown.starts);
        let mut steps = Vec::new();
        for container in latest.summary.iter().flat_map(|summary| &summary.containers) {
            if container.name == name {
                let is_past = container.restarts + 1 < starts;
                let is_running = !matches!(container.state, ContainerState::Waiting { .. });
                if is_past || (container.restarts + 1 == starts && is_running) {
                    steps.extend(self.earlier_exit(container));
                }
                if is_past && is_running {
                    steps.extend(self.state_step(container));
                }
                break;
            } else if container.role == ContainerRole::Init {
                steps.extend(self.state_step(container));
            }
        }
        steps
    }

    fn earlier_exit(&mut self, container: &ContainerSummary) -> Option<(Step, String)> {
        let exit = container.last_exit.as_ref()?;
        // A container that waits to run again still has the count of the run that ended.
        let run = container.restarts + u32::from(matches!(container.state, ContainerState::Waiting { .. }));
        self.exit_step(&container.name, run, exit.code, &exit.reason, "")
    }

    fn exit_step(&mut self, name: &str, run: u32, code: i32, reason: &str, message: &str) -> Option<(Step, String)> {
        let shown = self.containers.entry(name.to_owned()).or_default();
        // A pod that is stopped gives this reason to the containers that it never started.
        if shown.exits >= run || (shown.starts == 0 && reason == "ContainerStatusUnknown") {
            return None;
        }
        shown.exits = run;
        let reason = if matches!(reason, "" | "Completed" | "Error") { String::new() } else { format!(" ({reason})") };
        let message = if message.is_empty() { String::new() } else { format!(": {message}") };
        let step = Step::Exit { container: name.to_owned(), failed: code != 0 };
        Some((step, format!("container {name} exited with code {code}{reason}{message}")))
    }

    pub(super) fn handle_status(&mut self, progress: &StatusUpdate) -> Vec<(Step, String)> {
        let mut steps = Vec::new();
        let unreachable = matches!(progress.state, TaskState::TaskUnreachable | TaskState::TaskUnknown);
        match (std::mem::replace(&mut self.unreachable, unreachable), unreachable) {
            (false, true) => steps.push((Step::Warning, "its agent is unreachable; the pod may still run".to_owned())),
            (true, false) => steps.push((Step::Wait, "its agent is back".to_owned())),
            _ => {}
        }
        for container in progress.summary.iter().flat_map(|summary| &summary.containers) {
            steps.extend(self.earlier_exit(container));
            steps.extend(self.state_step(container));
        }
        let ready = progress.healthy.filter(|_| progress.state == TaskState::TaskRunning);
        if ready.is_some_and(|ready| std::mem::replace(&mut self.ready, ready) != ready) && self.ready {
            steps.push((Step::Ready, progress.ip.map(|ip| format!("at {ip}")).unwrap_or_default()));
        }
        steps
    }

    fn state_step(&mut self, container: &ContainerSummary) -> Option<(Step, String)> {
        let name = &container.name;
        match &container.state {
            ContainerState::Exited { code, reason, message } => {
                self.exit_step(name, container.restarts + 1, *code, reason, message)
            }
            state if state.is_routine_wait() || fatal_wait(container).is_some() => None,
            ContainerState::Waiting { reason, message } => {
                let delay = message.strip_prefix("back-off ").and_then(|rest| rest.split(' ').next());
                let (step, text) = match delay.filter(|_| reason == "CrashLoopBackOff") {
                    Some(delay) => (Step::Wait, format!("container {name} restarts after {delay} ({reason})")),
                    None => (Step::Warning, format!("container {name}: {message} ({reason})")),
                };
                let shown = self.containers.entry(name.clone()).or_default();
                let key = format!("{} {text}", container.restarts);
                (std::mem::replace(&mut shown.waiting, key.clone()) != key).then_some((step, text))
            }
            ContainerState::Running => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use mesolet_contract::StatusSummary;

    use super::super::outcome::tests::{container, exited};
    use super::*;

    fn lines_for(tracker: &mut StepTracker, container: ContainerSummary) -> Vec<String> {
        let summary = Some(StatusSummary { containers: vec![container], ..StatusSummary::default() });
        let steps = tracker.handle_status(&StatusUpdate { summary, ..StatusUpdate::new(TaskState::TaskRunning, "") });
        steps.into_iter().map(|(_, text)| text).collect()
    }

    #[test]
    fn each_exit_is_shown_once_whichever_status_has_it() {
        let after_oom = |restarts, state| {
            let last_exit = serde_json::from_str(r#"{"code":137,"reason":"OOMKilled"}"#).unwrap();
            ContainerSummary { last_exit, ..container("app", restarts, state) }
        };
        let (reason, message) = ("CrashLoopBackOff".to_owned(), "back-off 10s restarting failed container".to_owned());
        let backing_off = ContainerState::Waiting { reason, message };
        let (mut tracker, oom) = (StepTracker::default(), "container app exited with code 137 (OOMKilled)");
        assert_eq!(lines_for(&mut tracker, container("app", 0, exited(137, "OOMKilled"))), [oom]);
        assert!(lines_for(&mut tracker, after_oom(1, ContainerState::Running)).is_empty());
        let waiting = "container app restarts after 10s (CrashLoopBackOff)";
        assert_eq!(lines_for(&mut tracker, after_oom(1, backing_off.clone())), [oom, waiting]);
        assert!(lines_for(&mut tracker, after_oom(1, backing_off)).is_empty());
        assert_eq!(lines_for(&mut tracker, after_oom(2, exited(0, "Completed"))), ["container app exited with code 0"]);
    }
}

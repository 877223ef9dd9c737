//! One task's events and statuses as steps, with nothing said twice.

use std::collections::BTreeMap;

use mesolet_contract::{ContainerState, ContainerSummary, Progress, Role};
use mesolet_proto::v1::TaskState;

use super::Step;
use super::verdict::container_obstacle;
use crate::core::is_silence;

const MAX_HELD: usize = 16;

#[derive(Default)]
pub(super) struct Story {
    containers: BTreeMap<String, Told>,
    ready: bool,
    silent: bool,
    last_warning: String,
    /// Warnings about a pod that has not begun. If it is refused, its end says the same.
    held: Vec<String>,
}

#[derive(Default)]
struct Told {
    starts: u32,
    /// How many of its runs are known to have ended.
    exits: u32,
    waiting: String,
}

impl Story {
    pub(super) fn has_begun(&self) -> bool {
        self.containers.values().any(|told| told.starts > 0)
    }

    /// What a container's state will say better is left to that.
    pub(super) fn event(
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
                let told = self.containers.entry(name.to_owned()).or_default();
                told.starts += 1;
                Some(match told.starts - 1 {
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
                if is_new && container.is_none() && !self.has_begun() && self.held.len() < MAX_HELD {
                    self.held.push(text);
                    return None;
                }
                is_new.then_some((Step::Warning, text))
            }
        }
    }

    pub(super) fn take_held(&mut self) -> Vec<(Step, String)> {
        self.held.drain(..).map(|text| (Step::Warning, text)).collect()
    }

    /// Statuses and events travel apart. These are the exits that must have come before the start just told of: those
    /// of init containers, and of the container's own last run.
    pub(super) fn exits_before_start(&mut self, name: &str, latest: &Progress) -> Vec<(Step, String)> {
        let starts = self.containers.get(name).map_or(0, |told| told.starts);
        let mut steps = Vec::new();
        for container in latest.summary.iter().flat_map(|summary| &summary.containers) {
            if container.name == name {
                let is_past = container.restarts + 1 < starts;
                let is_running = !matches!(container.state, ContainerState::Waiting { .. });
                if is_past || (container.restarts + 1 == starts && is_running) {
                    steps.extend(self.earlier_exit(container));
                }
                if is_past && is_running {
                    steps.extend(self.state(container));
                }
                break;
            } else if container.role == Role::Init {
                steps.extend(self.state(container));
            }
        }
        steps
    }

    fn earlier_exit(&mut self, container: &ContainerSummary) -> Option<(Step, String)> {
        let exit = container.last_exit.as_ref()?;
        // A container that waits to run again still has the count of the run that ended.
        let run = container.restarts + u32::from(matches!(container.state, ContainerState::Waiting { .. }));
        self.exit(&container.name, run, exit.code, &exit.reason, "")
    }

    fn exit(&mut self, name: &str, run: u32, code: i32, reason: &str, message: &str) -> Option<(Step, String)> {
        let told = self.containers.entry(name.to_owned()).or_default();
        // A pod that is stopped gives this reason to the containers that it never got to.
        if told.exits >= run || (told.starts == 0 && reason == "ContainerStatusUnknown") {
            return None;
        }
        told.exits = run;
        let reason = if matches!(reason, "" | "Completed" | "Error") { String::new() } else { format!(" ({reason})") };
        let message = if message.is_empty() { String::new() } else { format!(": {message}") };
        let step = Step::Exit { container: name.to_owned(), failed: code != 0 };
        Some((step, format!("container {name} exited with code {code}{reason}{message}")))
    }

    pub(super) fn status(&mut self, progress: &Progress) -> Vec<(Step, String)> {
        let mut steps = Vec::new();
        let silent = is_silence(progress.state);
        match (std::mem::replace(&mut self.silent, silent), silent) {
            (false, true) => steps.push((Step::Warning, "its agent is unreachable; the pod may still run".to_owned())),
            (true, false) => steps.push((Step::Wait, "its agent is back".to_owned())),
            _ => {}
        }
        for container in progress.summary.iter().flat_map(|summary| &summary.containers) {
            steps.extend(self.earlier_exit(container));
            steps.extend(self.state(container));
        }
        let ready = progress.healthy.filter(|_| progress.state == TaskState::TaskRunning);
        if ready.is_some_and(|ready| std::mem::replace(&mut self.ready, ready) != ready) && self.ready {
            steps.push((Step::Ready, progress.ip.map(|ip| format!("at {ip}")).unwrap_or_default()));
        }
        steps
    }

    fn state(&mut self, container: &ContainerSummary) -> Option<(Step, String)> {
        let name = &container.name;
        match &container.state {
            ContainerState::Exited { code, reason, message } => {
                self.exit(name, container.restarts + 1, *code, reason, message)
            }
            state if state.is_routine_wait() || container_obstacle(container).is_some() => None,
            ContainerState::Waiting { reason, message } => {
                let delay = message.strip_prefix("back-off ").and_then(|rest| rest.split(' ').next());
                let (step, text) = match delay.filter(|_| reason == "CrashLoopBackOff") {
                    Some(delay) => (Step::Wait, format!("container {name} restarts after {delay} ({reason})")),
                    None => (Step::Warning, format!("container {name}: {message} ({reason})")),
                };
                let told = self.containers.entry(name.clone()).or_default();
                let said = format!("{} {text}", container.restarts);
                (std::mem::replace(&mut told.waiting, said.clone()) != said).then_some((step, text))
            }
            ContainerState::Running => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use mesolet_contract::Summary;

    use super::super::verdict::tests::{container, exited};
    use super::*;

    fn tell(story: &mut Story, container: ContainerSummary) -> Vec<String> {
        let summary = Some(Summary { containers: vec![container], ..Summary::default() });
        let steps = story.status(&Progress { summary, ..Progress::new(TaskState::TaskRunning, "") });
        steps.into_iter().map(|(_, text)| text).collect()
    }

    #[test]
    fn each_exit_is_told_once_whichever_status_shows_it() {
        let after_oom = |restarts, state| {
            let last_exit = serde_json::from_str(r#"{"code":137,"reason":"OOMKilled"}"#).unwrap();
            ContainerSummary { last_exit, ..container("app", restarts, state) }
        };
        let (reason, message) = ("CrashLoopBackOff".to_owned(), "back-off 10s restarting failed container".to_owned());
        let backing_off = ContainerState::Waiting { reason, message };
        let (mut story, oom) = (Story::default(), "container app exited with code 137 (OOMKilled)");
        assert_eq!(tell(&mut story, container("app", 0, exited(137, "OOMKilled"))), [oom]);
        assert!(tell(&mut story, after_oom(1, ContainerState::Running)).is_empty());
        let waiting = "container app restarts after 10s (CrashLoopBackOff)";
        assert_eq!(tell(&mut story, after_oom(1, backing_off.clone())), [oom, waiting]);
        assert!(tell(&mut story, after_oom(1, backing_off)).is_empty());
        assert_eq!(tell(&mut story, after_oom(2, exited(0, "Completed"))), ["container app exited with code 0"]);
    }
}

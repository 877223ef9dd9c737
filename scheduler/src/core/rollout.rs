//! The rollout: upgrades running executors to this scheduler's program and settings, a few at a time.
//!
//! None of its state is stored. Each executor knows its own, and the next scheduler asks again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use mesolet_contract::{Origin, Program, Release, Request, SecretPolicy, UpgradeState, UpgradeStatus};
use mesolet_daemon::Backoff;
use mesolet_proto::v1::{AgentId, ExecutorId};

use super::outbox::{Notice, Outbox, RolloutState, Timer};
use crate::policy::LaunchConfig;

/// How long upgrades wait for the answers of newly found executors, some of which may be upgrading already.
const DISCOVERY_DELAY: Duration = Duration::from_secs(1);
/// Starting upgrades looks at every executor, so changes are batched for this long.
const START_DELAY: Duration = Duration::from_millis(100);
/// How often to look for a free slot while executors wait, since one that exits frees its slot with no message.
const SLOT_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// Added to the timeout of an executor's new child process, so that the old one can be restarted and answer.
const ANSWER_MARGIN: Duration = Duration::from_secs(30);
const UPGRADING_QUERY_INTERVAL: Duration = Duration::from_secs(1);
const IDLE_QUERY_INTERVAL: Duration = Duration::from_secs(300);
const UNKNOWN_QUERY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
/// Frequent at first, since a new child process that has started may still be rolled back.
const UPGRADED_QUERY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), IDLE_QUERY_INTERVAL);
const BLOCKED_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(120));
/// The limit on each text that an executor sends, in bytes.
const MAX_TEXT_BYTES: usize = 1024;

#[derive(Default)]
pub(super) struct RolloutController {
    executors: BTreeMap<AgentId, Box<ExecutorUpgrade>>,
    /// The agents on which the upgrade was rolled back.
    failed: BTreeSet<AgentId>,
    /// Until one upgrade has succeeded, they go one at a time.
    any_succeeded: bool,
    not_before: Option<Instant>,
}

/// An executor's state, perhaps with its cause.
type Status = (RolloutState, Option<String>);

struct ExecutorUpgrade {
    executor: ExecutorId,
    node: String,
    state: RolloutState,
    detail: Option<String>,
    /// The settings that no upgrade can change, and that differ from the scheduler's.
    outdated_settings: Vec<String>,
    /// The version and hash that the executor reports.
    program: Option<(String, String)>,
    /// `None` until the executor has answered.
    serves_load_balancers: Option<bool>,
    /// The upgrade in progress was started by this scheduler.
    started_here: bool,
    /// When the executor last answered, or began to be queried.
    last_contact: Instant,
    query_backoff: Backoff,
    blocked_backoff: Backoff,
    /// Executors with fewer attempts go first, so that one that is always blocked delays no other.
    attempts: u32,
    last_block_cause: Option<String>,
}

fn truncate(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned()
}

impl RolloutController {
    pub(super) fn state(&self, agent: &AgentId, wanted: &LaunchConfig) -> Status {
        let Some(upgrade) = self.executors.get(agent) else { return (RolloutState::Unknown, None) };
        match self.halt_cause(wanted) {
            Some(cause) if upgrade.state == RolloutState::Waiting => (RolloutState::Halted, Some(cause)),
            _ => (upgrade.state, upgrade.detail.clone()),
        }
    }

    /// The version and hash that the agent's executor reports.
    pub(super) fn program(&self, agent: &AgentId) -> Option<&(String, String)> {
        self.executors.get(agent)?.program.as_ref()
    }

    /// `None` until the agent's executor has said so, and while a child on trial may give way to one that does not.
    pub(super) fn serves_load_balancers(&self, agent: &AgentId) -> Option<bool> {
        let upgrade = self.executors.get(agent)?;
        upgrade.serves_load_balancers.filter(|serves| !serves || upgrade.state != RolloutState::Upgrading)
    }

    fn halt_cause(&self, wanted: &LaunchConfig) -> Option<String> {
        let (policy, failures) = (wanted.rollout.as_ref()?, self.failed.len());
        if policy.parallelism == 0 {
            return Some("--upgrade-parallelism is 0".to_owned());
        }
        (failures > policy.max_failures)
            .then(|| format!("the upgrade has failed on {failures} agents, which is more than --upgrade-max-failures"))
    }

    /// The master has listed an executor that this scheduler did not know.
    pub(super) fn handle_executor_found(&mut self, now: Instant) {
        self.not_before = Some(now + DISCOVERY_DELAY);
    }

    pub(super) fn awaits_restart(&self, agent: &AgentId, wanted: &LaunchConfig) -> bool {
        let needs_restart = self.executors.get(agent).is_some_and(|it| it.state == RolloutState::NeedsRestart);
        needs_restart && self.halt_cause(wanted).is_none()
    }

    pub(super) fn is_tracking(&self, agent: &AgentId) -> bool {
        self.executors.contains_key(agent)
    }

    /// Begins to query an executor that can receive messages.
    pub(super) fn track(
        &mut self,
        now: Instant,
        agent: &AgentId,
        (executor, node): (&ExecutorId, &str),
        outdated_settings: Vec<String>,
        out: &mut Outbox,
    ) {
        let upgrade = ExecutorUpgrade {
            executor: executor.clone(),
            node: node.to_owned(),
            state: RolloutState::Unknown,
            detail: None,
            outdated_settings,
            program: None,
            serves_load_balancers: None,
            started_here: false,
            last_contact: now,
            query_backoff: UNKNOWN_QUERY_BACKOFF,
            blocked_backoff: BLOCKED_BACKOFF,
            attempts: 0,
            last_block_cause: None,
        };
        self.executors.insert(agent.clone(), Box::new(upgrade));
        out.timers.set(Timer::QueryExecutor(agent.clone()), now);
    }

    pub(super) fn forget(&mut self, agent: &AgentId) {
        self.executors.remove(agent);
    }

    /// An executor that dies while it upgrades counts as a failure.
    pub(super) fn handle_executor_died(&mut self, now: Instant, agent: &AgentId, out: &mut Outbox) {
        if self.executors.get(agent).is_some_and(|upgrade| upgrade.started_here) {
            self.transition(now, agent, (RolloutState::RolledBack, Some("it died during its upgrade".to_owned())), out);
        }
    }

    /// Asks the executor how it compares with the wanted release. If `started_here` is set, the same message tells it
    /// to upgrade.
    pub(super) fn query(&mut self, now: Instant, agent: &AgentId, wanted: &LaunchConfig, out: &mut Outbox) {
        let (Some(policy), Some(upgrade)) = (&wanted.rollout, self.executors.get_mut(agent)) else { return };
        let timeout = Duration::from_secs(policy.timeout.as_secs()).saturating_add(ANSWER_MARGIN);
        let next_query = match upgrade.state {
            RolloutState::Blocked => {
                upgrade.state = RolloutState::Waiting;
                out.timers.set(Timer::QueryExecutor(agent.clone()), now + IDLE_QUERY_INTERVAL);
                return out.timers.set_no_later_than(Timer::StartUpgrades, now + START_DELAY);
            }
            RolloutState::Upgrading if now - upgrade.last_contact > timeout => {
                let detail = "it stopped responding during its upgrade".to_owned();
                return self.transition(now, agent, (RolloutState::Unknown, Some(detail)), out);
            }
            RolloutState::Upgrading => UPGRADING_QUERY_INTERVAL,
            _ => upgrade.query_backoff.next_delay(),
        };
        out.timers.set(Timer::QueryExecutor(agent.clone()), now + next_query);
        let origin = match &wanted.executor.program {
            Program::Fetched { executor, .. } => Origin::Url(executor.url.clone()),
            Program::Installed(path) => Origin::Path(path.clone()),
        };
        let (sha256, args, settings) = (policy.sha256.clone(), wanted.executor.args.clone(), wanted.settings.clone());
        let release = Release { origin, sha256, args, settings, timeout_seconds: policy.timeout.as_secs() };
        if let Ok(data) = (Request::Upgrade { release, begin: upgrade.started_here }).encode(SecretPolicy::Refuse) {
            out.message(agent, &upgrade.executor, data);
        }
    }

    /// Takes an executor's answer to this scheduler's query.
    pub(super) fn handle_answer(&mut self, now: Instant, agent: &AgentId, answer: &UpgradeStatus, out: &mut Outbox) {
        let Some(upgrade) = self.executors.get_mut(agent) else { return };
        (upgrade.last_contact, upgrade.serves_load_balancers) = (now, Some(answer.serves_load_balancers));
        upgrade.program = Some((truncate(&answer.version), truncate(&answer.sha256)));
        let state = match (answer.state, upgrade.state) {
            (UpgradeState::Current, _) if !upgrade.outdated_settings.is_empty() => {
                let detail = format!("it keeps its own {} until it exits", upgrade.outdated_settings.join(", "));
                return self.transition(now, agent, (RolloutState::NeedsRestart, Some(detail)), out);
            }
            (UpgradeState::Current, _) => RolloutState::Current,
            // These answer a query from before the upgrade was started, or from before it was blocked.
            (UpgradeState::Outdated, _) if upgrade.started_here => return,
            (UpgradeState::Outdated, RolloutState::Blocked | RolloutState::Waiting) => return,
            (UpgradeState::Outdated, _) => RolloutState::Waiting,
            (UpgradeState::Upgrading, _) => RolloutState::Upgrading,
            (UpgradeState::Blocked, _) => RolloutState::Blocked,
            (UpgradeState::RolledBack, _) => RolloutState::RolledBack,
            (UpgradeState::Unknown, _) => RolloutState::Unknown,
        };
        self.transition(now, agent, (state, answer.detail.as_deref().map(truncate)), out);
    }

    fn transition(&mut self, now: Instant, agent: &AgentId, (state, detail): Status, out: &mut Outbox) {
        let Some(upgrade) = self.executors.get_mut(agent) else { return };
        upgrade.detail.clone_from(&detail);
        if std::mem::replace(&mut upgrade.state, state) == state {
            return;
        }
        let succeeded = std::mem::take(&mut upgrade.started_here)
            && matches!(state, RolloutState::Current | RolloutState::NeedsRestart);
        upgrade.query_backoff = match state {
            RolloutState::Unknown => UNKNOWN_QUERY_BACKOFF,
            _ if succeeded => UPGRADED_QUERY_BACKOFF,
            _ => Backoff::new(IDLE_QUERY_INTERVAL, IDLE_QUERY_INTERVAL),
        };
        let (next_query, notify) = match state {
            RolloutState::Upgrading => (UPGRADING_QUERY_INTERVAL, false),
            RolloutState::Blocked => {
                let is_new_cause = std::mem::replace(&mut upgrade.last_block_cause, detail.clone()) != detail;
                (upgrade.blocked_backoff.next_delay(), is_new_cause)
            }
            RolloutState::Waiting => (IDLE_QUERY_INTERVAL, false),
            RolloutState::Current => (upgrade.query_backoff.next_delay(), succeeded),
            _ => (upgrade.query_backoff.next_delay(), true),
        };
        self.any_succeeded |= succeeded;
        if state == RolloutState::RolledBack {
            self.failed.insert(agent.clone());
        }
        if notify {
            out.notify(Notice::UpgradeChanged(upgrade.node.clone(), state, detail));
        }
        out.timers.set(Timer::QueryExecutor(agent.clone()), now + next_query);
        out.timers.set_no_later_than(Timer::StartUpgrades, now + START_DELAY);
    }

    /// Starts as many of the waiting upgrades as the parallelism allows.
    pub(super) fn start_upgrades(&mut self, now: Instant, wanted: &LaunchConfig, out: &mut Outbox) {
        let Some(policy) = wanted.rollout.as_ref().filter(|_| self.halt_cause(wanted).is_none()) else { return };
        if let Some(time) = self.not_before.filter(|time| now < *time) {
            return out.timers.set(Timer::StartUpgrades, time);
        }
        let in_state = |state| self.executors.iter().filter(move |(_, upgrade)| upgrade.state == state);
        let parallelism = if self.any_succeeded { policy.parallelism } else { 1 };
        let slots = parallelism.saturating_sub(in_state(RolloutState::Upgrading).count());
        let waiting: BTreeSet<_> =
            in_state(RolloutState::Waiting).map(|(agent, upgrade)| (upgrade.attempts, agent.clone())).collect();
        if waiting.len() > slots {
            out.timers.set(Timer::StartUpgrades, now + SLOT_CHECK_INTERVAL);
        }
        for (_, agent) in waiting.into_iter().take(slots) {
            let Some(upgrade) = self.executors.get_mut(&agent) else { continue };
            (upgrade.state, upgrade.started_here, upgrade.last_contact) = (RolloutState::Upgrading, true, now);
            upgrade.attempts += 1;
            self.query(now, &agent, wanted, out);
        }
    }
}

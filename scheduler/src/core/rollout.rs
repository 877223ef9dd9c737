//! Brings running executors to this scheduler's program and settings, a few at a time. Nothing of it is stored: each
//! executor knows how it stands, and the next scheduler asks again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use mesolet_contract::{Origin, Program, Release, Request, Standing, UpgradeState};
use mesolet_daemon::Backoff;
use mesolet_proto::v1::AgentId;
use serde::Serialize;

use super::requests::Unanswered;
use super::{Core, Notice, Timer, calls};

/// How long turns wait for the answers of executors that have just been found, some of which may be upgrading.
const GATHER: Duration = Duration::from_secs(1);
/// Giving turns looks at every agent.
const TURN_GAP: Duration = Duration::from_millis(100);
const TURN_CHECK: Duration = Duration::from_secs(5);
const DURING_TURN: Duration = Duration::from_secs(1);
/// Beyond the time that a new child has, for the old one to return and answer.
const SILENCE_ALLOWANCE: Duration = Duration::from_secs(30);
const AT_REST: Duration = Duration::from_secs(300);
const UNANSWERED: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
const BLOCKED: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(120));
/// A new child that has come up may yet be gone back on.
const UPGRADED: Backoff = Backoff::new(Duration::from_secs(2), AT_REST);
const LONGEST_TEXT: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum RolloutState {
    Unknown,
    Current,
    Waiting,
    Upgrading,
    Blocked,
    RolledBack,
    /// Waiting, while no turns are given.
    Halted,
    /// It is older than upgrades are, and takes only the kubelet's settings.
    Unsupported,
}

#[derive(Default)]
pub(super) struct Rolling {
    failed: BTreeSet<AgentId>,
    /// Until one upgrade has worked, they go one by one.
    proven: bool,
    not_before: Option<Instant>,
}

/// One executor's part in it.
pub(super) struct Track {
    state: RolloutState,
    detail: Option<String>,
    /// Its version and hash, by its own word.
    pub(super) program: Option<(String, String)>,
    /// This scheduler has given it the turn that it is in.
    told_to_begin: bool,
    /// When it was last heard, or began to be asked.
    heard: Option<Instant>,
    repeat: Backoff,
    retry: Backoff,
    /// One that is blocked again and again holds no other back.
    turns: u32,
    last_block: Option<String>,
}

impl Default for Track {
    fn default() -> Self {
        Self {
            state: RolloutState::Unknown,
            detail: None,
            program: None,
            told_to_begin: false,
            heard: None,
            repeat: UNANSWERED,
            retry: BLOCKED,
            turns: 0,
            last_block: None,
        }
    }
}

fn clip(text: &str) -> String {
    text[..text.floor_char_boundary(LONGEST_TEXT)].to_owned()
}

impl Core {
    fn track_of(&mut self, agent: &AgentId) -> Option<&mut Track> {
        self.launching.rollout.as_ref()?;
        let executor = self.agents.get_mut(agent)?.executor.as_mut().filter(|executor| !executor.is_sweeper())?;
        Some(&mut executor.track)
    }

    /// The executor was there before this scheduler knew of it.
    pub(super) fn executor_found(&mut self, now: Instant, agent: &AgentId) {
        if self.launching.rollout.is_none() {
            return self.configure(now, agent);
        }
        self.rolling.not_before = Some(now + GATHER);
        self.begin_asking(now, agent);
    }

    /// Once it can hear. Said again, it does nothing.
    pub(super) fn begin_asking(&mut self, now: Instant, agent: &AgentId) {
        if let Some(track) = self.track_of(agent).filter(|track| track.heard.is_none()) {
            track.heard = Some(now);
            self.timers.set(Timer::Ask(agent.clone()), now);
        }
    }

    fn configure(&mut self, now: Instant, agent: &AgentId) {
        if let Some(executor) = self.agents.get_mut(agent).and_then(|agent| agent.executor.as_mut()) {
            executor.settings = Some(Unanswered::new(Request::Configure(self.launching.settings.clone())).into());
            self.timers.set(Timer::Configure(agent.clone()), now);
        }
    }

    fn wanted_release(&self) -> Option<Release> {
        let (rollout, spec) = (self.launching.rollout.as_ref()?, &self.launching.executor);
        Some(Release {
            origin: match &spec.program {
                Program::Fetched { executor, .. } => Origin::Url(executor.url.clone()),
                Program::Installed(path) => Origin::Path(path.clone()),
            },
            sha256: rollout.sha256.clone(),
            args: spec.args.clone(),
            settings: self.launching.settings.clone(),
            patience_seconds: rollout.timeout.as_secs(),
        })
    }

    pub(super) fn ask(&mut self, now: Instant, agent: &AgentId) {
        let Some(release) = self.wanted_release() else { return };
        let patience = Duration::from_secs(release.patience_seconds).saturating_add(SILENCE_ALLOWANCE);
        let Some(track) = self.track_of(agent) else { return };
        let Some(heard) = track.heard else { return };
        let next = match track.state {
            RolloutState::Unsupported => return,
            RolloutState::Blocked => {
                track.state = RolloutState::Waiting;
                self.timers.set(Timer::Ask(agent.clone()), now + AT_REST);
                return self.want_turns(now);
            }
            RolloutState::Upgrading if now - heard > patience => {
                self.enter(now, agent, RolloutState::Unknown, Some("it fell silent in its turn".to_owned()));
                return;
            }
            RolloutState::Upgrading => DURING_TURN,
            _ => track.repeat.next_delay(),
        };
        let request = Request::Upgrade { release, begin: track.told_to_begin };
        self.timers.set(Timer::Ask(agent.clone()), now + next);
        let executor = self.agents.get(agent).and_then(|agent| agent.executor.as_ref());
        if let (Some(executor), Ok(data)) = (executor, request.encode(self.policy.secrets)) {
            self.call(calls::message(agent.clone(), executor.id.clone(), data));
        }
    }

    pub(super) fn hear_standing(&mut self, now: Instant, agent: &AgentId, standing: Standing) {
        let asked = standing.generation == self.launching.settings.generation;
        let Some(track) = self.track_of(agent).filter(|_| asked) else { return };
        (track.heard, track.program) = (Some(now), Some((clip(&standing.version), clip(&standing.sha256))));
        let state = match (standing.state, track.state) {
            (UpgradeState::Current, _) => RolloutState::Current,
            // It answers a question from before the turn, or before the pause that follows a block.
            (UpgradeState::Outdated, _) if track.told_to_begin => return,
            (UpgradeState::Outdated, RolloutState::Blocked | RolloutState::Waiting) => return,
            (UpgradeState::Outdated, _) => RolloutState::Waiting,
            (UpgradeState::Upgrading, _) => RolloutState::Upgrading,
            (UpgradeState::Blocked, _) => RolloutState::Blocked,
            (UpgradeState::RolledBack, _) => RolloutState::RolledBack,
            (UpgradeState::Unknown, _) => RolloutState::Unknown,
        };
        self.enter(now, agent, state, standing.detail.as_deref().map(clip));
    }

    /// Whether the question about a release is what the executor has not understood.
    pub(super) fn hear_puzzlement(&mut self, now: Instant, agent: &AgentId) -> bool {
        let awaited = |track: &mut Track| track.heard.is_some() && track.state == RolloutState::Unknown;
        let asked = self.track_of(agent).is_some_and(|track| awaited(track) && track.program.is_none());
        if asked {
            let detail = "it keeps its program and flags until it exits, and takes only the kubelet's settings";
            self.enter(now, agent, RolloutState::Unsupported, Some(detail.to_owned()));
            self.configure(now, agent);
        }
        asked
    }

    /// Before the core forgets it.
    pub(super) fn executor_died(&mut self, now: Instant, agent: &AgentId) {
        if self.track_of(agent).is_some_and(|track| track.told_to_begin) {
            self.enter(now, agent, RolloutState::RolledBack, Some("it died in its turn".to_owned()));
        }
    }

    fn enter(&mut self, now: Instant, agent: &AgentId, state: RolloutState, detail: Option<String>) {
        let Some(track) = self.track_of(agent) else { return };
        let was = std::mem::replace(&mut track.state, state);
        track.detail.clone_from(&detail);
        if was == state {
            return;
        }
        let upgraded = state == RolloutState::Current && track.told_to_begin;
        track.told_to_begin = false;
        track.repeat = match state {
            RolloutState::Unknown => UNANSWERED,
            _ if upgraded => UPGRADED,
            _ => Backoff::new(AT_REST, AT_REST),
        };
        let (next, is_news) = match state {
            RolloutState::Upgrading => (DURING_TURN, false),
            RolloutState::Blocked => {
                (track.retry.next_delay(), std::mem::replace(&mut track.last_block, detail.clone()) != detail)
            }
            RolloutState::Waiting => (AT_REST, false),
            RolloutState::Current => (track.repeat.next_delay(), upgraded || detail.is_some()),
            _ => (track.repeat.next_delay(), true),
        };
        self.timers.set(Timer::Ask(agent.clone()), now + next);
        self.rolling.proven |= upgraded;
        self.rolling.failed.extend((state == RolloutState::RolledBack).then(|| agent.clone()));
        let node = self.agents.get(agent).map(|agent| agent.node.name.clone()).filter(|_| is_news);
        self.notices.extend(node.map(|node| Notice::Rollout(node, state, detail)));
        self.want_turns(now);
    }

    fn want_turns(&mut self, now: Instant) {
        self.timers.set_by(Timer::Turns, now + TURN_GAP);
    }

    /// Why no turns are given.
    fn halt(&self) -> Option<String> {
        let rollout = self.launching.rollout.as_ref()?;
        match self.rolling.failed.len() {
            _ if rollout.parallelism == 0 => Some("--upgrade-parallelism is 0".to_owned()),
            count if count > rollout.max_failures => {
                Some(format!("the upgrade has failed on {count} agents, which is more than --upgrade-max-failures"))
            }
            _ => None,
        }
    }

    pub(super) fn give_turns(&mut self, now: Instant) {
        let Some(rollout) = self.launching.rollout.as_ref().filter(|_| self.halt().is_none()) else { return };
        if let Some(time) = self.rolling.not_before.filter(|time| now < *time) {
            return self.timers.set(Timer::Turns, time);
        }
        let tracks = self.agents.iter().filter_map(|(id, agent)| Some((id, &agent.executor.as_ref()?.track)));
        let upgrading = tracks.clone().filter(|(_, track)| track.state == RolloutState::Upgrading).count();
        let waiting = tracks.filter(|(_, track)| track.state == RolloutState::Waiting);
        let waiting: BTreeSet<_> = waiting.map(|(id, track)| (track.turns, id.clone())).collect();
        let free = if self.rolling.proven { rollout.parallelism } else { 1 }.saturating_sub(upgrading);
        if waiting.len() > free {
            // An executor that exits gives its turn up without a word.
            self.timers.set(Timer::Turns, now + TURN_CHECK);
        }
        for (_, agent) in waiting.into_iter().take(free) {
            let Some(track) = self.track_of(&agent) else { continue };
            (track.state, track.told_to_begin, track.heard) = (RolloutState::Upgrading, true, Some(now));
            track.turns += 1;
            self.ask(now, &agent);
        }
    }

    pub(crate) fn rollout_counts(&self) -> BTreeMap<RolloutState, usize> {
        let mut counts = BTreeMap::new();
        for executor in self.agents.values().filter_map(|agent| agent.executor.as_ref()).filter(|it| !it.is_sweeper()) {
            *counts.entry(self.rollout_view(&executor.track).0).or_default() += 1;
        }
        counts
    }

    pub(super) fn rollout_view(&self, track: &Track) -> (RolloutState, Option<String>) {
        match self.halt().filter(|_| track.state == RolloutState::Waiting) {
            Some(cause) => (RolloutState::Halted, Some(cause)),
            None => (track.state, track.detail.clone()),
        }
    }
}

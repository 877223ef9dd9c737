//! Whether an agent can run pods at all, going by its flags, its description, and the executors that failed to start.

use mesolet_contract::agent_flags::{self, AgentFlags, MAX_CGROUP_V2_CPUS};
use mesolet_placement::{Node, REGION};
use mesolet_pod::printable;
use mesolet_proto::resources::{CPUS, MEM, Resources, Scalar};

use super::resources::usable_amount;
use crate::policy::Policy;

/// One failure may be a bad download, and a second bad luck.
const MAX_FAILED_STARTS: u32 = 3;
const MAX_CAUSE_CHARS: usize = 1024;

/// Why an agent's Node is not ready.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct NotReady {
    pub(crate) reason: NotReadyReason,
    pub(crate) message: String,
}

/// The `reason` of the Node's `Ready` condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NotReadyReason {
    UnsupportedAgentFlags,
    NotOffered,
    AgentDeactivated,
    NoRoomForExecutor,
    ExecutorFailed,
    ExecutorStarting,
    NoCertificate,
}

impl NotReadyReason {
    const ALL: [Self; 7] = [
        Self::UnsupportedAgentFlags,
        Self::NotOffered,
        Self::AgentDeactivated,
        Self::NoRoomForExecutor,
        Self::ExecutorFailed,
        Self::ExecutorStarting,
        Self::NoCertificate,
    ];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::UnsupportedAgentFlags => "UnsupportedAgentFlags",
            Self::NotOffered => "NotOffered",
            Self::AgentDeactivated => "AgentDeactivated",
            Self::NoRoomForExecutor => "NoRoomForExecutor",
            Self::ExecutorFailed => "ExecutorFailed",
            Self::ExecutorStarting => "ExecutorStarting",
            Self::NoCertificate => "NoCertificate",
        }
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|reason| reason.as_str() == text)
    }

    /// Whether the cause may end with the next offer or the next executor.
    pub(super) fn is_transient(self) -> bool {
        !matches!(self, Self::UnsupportedAgentFlags | Self::NotOffered | Self::AgentDeactivated)
    }
}

impl NotReady {
    pub(super) fn deactivated() -> Self {
        let message =
            "the Mesos agent is drained or deactivated, and gets an executor after REACTIVATE_AGENT".to_owned();
        Self { reason: NotReadyReason::AgentDeactivated, message }
    }

    pub(super) fn no_certificate(refusal: &str) -> Self {
        let message = format!("the kubelet gets no certificate: {}", shortened(refusal));
        Self { reason: NotReadyReason::NoCertificate, message }
    }
}

fn shortened(cause: &str) -> String {
    printable(cause).chars().take(MAX_CAUSE_CHARS).collect()
}

#[derive(Default)]
pub(super) struct Readiness {
    /// When the agent last registered or reregistered.
    registered_at: i64,
    /// `None` unless the agent has shown its flags.
    flags: Option<FlagEffects>,
    /// Mesos has offered the agent's cpus, which settles whether it would.
    was_offered: bool,
    failed_starts: Option<Box<FailedStarts>>,
    /// Why the last attempt to start an executor found no resources for it.
    no_room: Option<Box<str>>,
}

struct FlagEffects {
    problem: Option<String>,
    may_limit_cpus: bool,
    kills_for_full_volumes: bool,
}

impl FlagEffects {
    fn of(flags: &AgentFlags) -> Self {
        let problems = Vec::from_iter(agent_flags::problems(flags).iter().map(ToString::to_string));
        Self {
            problem: (!problems.is_empty()).then(|| printable(&problems.join("; and ")).into_owned()),
            may_limit_cpus: agent_flags::may_limit_cpus(flags),
            kills_for_full_volumes: agent_flags::kills_for_full_volumes(flags),
        }
    }
}

/// Executors that have failed in a row, before their kubelet had a pod.
struct FailedStarts {
    count: u32,
    /// The ID of the last one, or of its only task.
    last: String,
    cause: String,
}

impl Readiness {
    /// Returns whether the agent has restarted. It may then have been put right.
    pub(super) fn handle_listed(&mut self, registered_at: i64) -> bool {
        let has_restarted = std::mem::replace(&mut self.registered_at, registered_at) != registered_at;
        if has_restarted {
            self.failed_starts = None;
        }
        has_restarted
    }

    pub(super) fn set_no_room(&mut self, message: String) {
        self.no_room = Some(message.into());
    }

    pub(super) fn clear_no_room(&mut self) {
        self.no_room = None;
    }

    pub(super) fn set_flags(&mut self, flags: Option<&AgentFlags>) {
        self.flags = flags.map(FlagEffects::of);
    }

    pub(super) fn was_offered(&self) -> bool {
        self.was_offered
    }

    pub(super) fn handle_offered(&mut self) {
        self.was_offered = true;
    }

    /// An executor counts once, however many of its tasks fail.
    pub(super) fn handle_failed_start(&mut self, id: &str, cause: &str) {
        let before = self.failed_starts.take();
        let count = before.map_or(1, |before| before.count + u32::from(before.last != id));
        self.failed_starts = Some(Box::new(FailedStarts { count, last: id.to_owned(), cause: shortened(cause) }));
    }

    pub(super) fn handle_started(&mut self) {
        self.failed_starts = None;
    }

    pub(super) fn executors_keep_failing(&self) -> bool {
        self.failed_starts.as_ref().is_some_and(|failed| failed.count >= MAX_FAILED_STARTS)
    }

    /// The most cpus that the executor may hold with its tasks. An agent that hides its flags is taken to have the limit.
    pub(super) fn max_cpus(&self) -> Option<Scalar> {
        self.flags.as_ref().is_none_or(|flags| flags.may_limit_cpus).then_some(Scalar::from_whole(MAX_CGROUP_V2_CPUS))
    }

    pub(super) fn kills_for_full_volumes(&self) -> bool {
        self.flags.as_ref().is_some_and(|flags| flags.kills_for_full_volumes)
    }

    /// Why the agent's flags let no executor start.
    pub(super) fn flag_problem(&self) -> Option<String> {
        Some(format!("the Mesos agent cannot run pods: {}", self.flags.as_ref()?.problem.as_ref()?))
    }

    /// For an agent whose executor is on its way.
    pub(super) fn starting(&self) -> NotReady {
        let message = match &self.failed_starts {
            Some(failed) => format!("the last executor did not start, and another is tried: {}", failed.cause),
            None => "the executor is starting; if this lasts, see stderr in its sandbox".to_owned(),
        };
        NotReady { reason: NotReadyReason::ExecutorStarting, message }
    }

    /// For an agent with no executor. `master_region` is that of the master's `--domain`.
    pub(super) fn not_ready(
        &self,
        node: &Node,
        total: &Resources,
        policy: &Policy,
        master_region: Option<&str>,
    ) -> Option<NotReady> {
        let (reason, message) = if let Some(problem) = self.flag_problem() {
            (NotReadyReason::UnsupportedAgentFlags, problem)
        } else if let Some(failed) = self.failed_starts.as_ref().filter(|_| self.executors_keep_failing()) {
            let advice = "`mesolet doctor --probe` checks the agent";
            (NotReadyReason::ExecutorFailed, format!("executors do not start there: {}; {advice}", failed.cause))
        } else if !self.was_offered
            && let Some(cause) = why_never_offered(node, total, policy, master_region)
        {
            (NotReadyReason::NotOffered, cause)
        } else {
            (NotReadyReason::NoRoomForExecutor, self.no_room.as_deref()?.to_owned())
        };
        Some(NotReady { reason, message })
    }
}

fn why_never_offered(node: &Node, total: &Resources, policy: &Policy, master_region: Option<&str>) -> Option<String> {
    let remote_region = node.labels.get(REGION).filter(|region| master_region.is_some_and(|own| own != *region));
    let cause = if total.scalar("gpus") > Scalar::ZERO && !policy.use_gpu_agents {
        "it has GPUs; give the scheduler --use-gpu-agents".to_owned()
    } else if let Some(region) = remote_region.filter(|_| !policy.use_remote_agents) {
        format!("it is in the region {region:?}, and the master is not; give the scheduler --use-remote-agents")
    } else if [CPUS, MEM].iter().any(|name| usable_amount(total, name, &policy.role) == Scalar::ZERO) {
        let fix = "reserve some or change --role, unless the master only hides them for lack of the ACL view_roles";
        format!("the master shows no cpus or no memory there that the role {} may use; {fix}", policy.role)
    } else {
        return None;
    };
    Some(format!("Mesos does not offer the agent to this framework: {cause}"))
}

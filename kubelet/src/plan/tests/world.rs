//! A simulated runtime for the planner to drive. It fails the test if a container starts when it must not.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use mesolet_pod::{PodExt, PodUid, RestartPolicy, is_sidecar};
use mesolet_runtime::{ContainerId, ContainerState, ContainerStatus, Error, Exit, Image, SandboxId, SandboxStatus};

use crate::labels::{ContainerLabels, RunLabels};
use crate::plan::{
    Action, Checkpoint, Input, KnownState, NewContainer, Observation, Operation, Planner, PlannerConfig, Recovered,
    RuntimeId,
};
use crate::pod_error::{PodError, Reason};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum CallOutcome {
    Succeeds,
    Fails,
    /// The call takes effect, but its answer is lost.
    TimesOut,
}

pub(super) struct World {
    pub(super) now: Timestamp,
    pub(super) pod: Arc<Pod>,
    pub(super) planner: Planner,
    pub(super) timeout: Option<Timestamp>,
    pub(super) pending: Vec<Action>,
    /// Results of actions that the planner has not received yet.
    pub(super) results: Vec<Input>,
    pub(super) containers: Vec<(ContainerLabels, ContainerStatus)>,
    pub(super) sandboxes: Vec<(ContainerLabels, SandboxStatus)>,
    /// The containers that ran, and have been removed.
    pruned: Vec<(ContainerLabels, ContainerStatus)>,
    /// Start calls of a kubelet that has died, which the runtime has yet to perform.
    pub(super) late_starts: Vec<ContainerId>,
    pub(super) checkpoint: Option<Checkpoint>,
    has_run: Vec<String>,
    /// Only a new image may run a container again under `Never`.
    edited: Vec<String>,
    pub(super) from_api_server: bool,
    /// Events, starts and stops, in order.
    pub(super) history: Vec<String>,
    created: u32,
}

fn planner(pod: &Arc<Pod>, from_api_server: bool, recovered: Option<Recovered>, now: Timestamp) -> Planner {
    let max_restart_backoff = Duration::from_secs(300);
    let config = PlannerConfig {
        node_ips: vec![[10, 0, 0, 1].into()],
        from_api_server,
        trust_logs_without_containers: true,
        runtime: "test".into(),
        max_restart_backoff,
    };
    let mut planner = Planner::new(pod.clone(), config, recovered, now);
    planner.handle_input(Input::Admitted(Ok(())), now);
    planner
}

pub(super) fn name(labels: &ContainerLabels) -> &str {
    &labels.run.as_ref().unwrap().container
}

fn sandbox_of(labels: &ContainerLabels) -> &SandboxId {
    &labels.run.as_ref().unwrap().sandbox
}

fn is_running(status: &ContainerStatus) -> bool {
    matches!(status.state, ContainerState::Running { .. })
}

impl World {
    pub(super) fn new(pod: Arc<Pod>) -> Self {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let planner = planner(&pod, false, None, now);
        let (pending, results, containers, sandboxes, history) = Default::default();
        let (pruned, late_starts, checkpoint, has_run, edited, from_api_server, timeout, created) = Default::default();
        let mut world = Self {
            now,
            pod,
            planner,
            timeout,
            pending,
            results,
            containers,
            sandboxes,
            history,
            created,
            pruned,
            late_starts,
            checkpoint,
            has_run,
            edited,
            from_api_server,
        };
        world.plan();
        world
    }

    /// The runtime still performs the start calls that the old kubelet had made.
    pub(super) fn restart_kubelet(&mut self) {
        let started = self.all_runs().filter(|(_, status)| status.state != ContainerState::Created);
        let mut started: Vec<_> =
            started.map(|(labels, it)| (name(labels).to_owned(), (labels.attempt, it.created))).collect();
        started.sort();
        let recovered =
            self.checkpoint.clone().map_or(Recovered::Logs(BTreeMap::from_iter(started)), Recovered::Checkpoint);
        self.planner = planner(&self.pod, self.from_api_server, Some(recovered), self.now);
        for action in std::mem::take(&mut self.pending) {
            if let Action::Start { id, .. } = action {
                self.late_starts.push(id);
            }
        }
        self.results.clear();
        self.plan();
    }

    pub(super) fn handle(&mut self, input: Input) {
        self.planner.handle_input(input, self.now);
        self.plan();
    }

    pub(super) fn pass(&mut self, time: Duration) {
        self.now += time;
        self.plan();
    }

    pub(super) fn status(&mut self) -> PodStatus {
        self.planner.status(self.now)
    }

    pub(super) fn running(&self) -> Vec<&str> {
        self.containers.iter().filter(|(_, status)| is_running(status)).map(|(labels, _)| name(labels)).collect()
    }

    pub(super) fn running_id(&self, container: &str) -> Option<ContainerId> {
        let found = self.containers.iter().find(|(labels, status)| name(labels) == container && is_running(status));
        found.map(|(_, status)| status.id.clone())
    }

    pub(super) fn set_image(&mut self, container: &str, image: &str) {
        let spec = Arc::make_mut(&mut self.pod).spec.as_mut().unwrap();
        self.edited.push(container.to_owned());
        let mut all = spec.init_containers.iter_mut().flatten().chain(&mut spec.containers);
        all.find(|spec| spec.name == container).unwrap().image = Some(image.to_owned());
        self.handle(Input::Updated(self.pod.clone()));
    }

    pub(super) fn exit(&mut self, container: &str, code: i32) {
        if let Some(id) = self.running_id(container) {
            self.end(&id, code);
        }
    }

    pub(super) fn kill_sandbox(&mut self) {
        self.sandboxes.iter_mut().for_each(|(_, sandbox)| sandbox.ready = false);
    }

    /// Like `docker container prune`: removes every container that is not running, even one that was only created.
    pub(super) fn prune(&mut self) {
        self.sandboxes.retain(|(_, sandbox)| sandbox.ready);
        self.remove_containers(|_, status| !is_running(status));
    }

    fn remove_containers(&mut self, should_remove: impl Fn(&ContainerLabels, &ContainerStatus) -> bool) {
        let removed = self.containers.extract_if(.., |(labels, status)| should_remove(labels, status));
        self.pruned.extend(removed.filter(|(_, status)| status.state != ContainerState::Created));
    }

    fn all_runs(&self) -> impl Iterator<Item = &(ContainerLabels, ContainerStatus)> {
        self.containers.iter().chain(&self.pruned)
    }

    pub(super) fn finish_late_starts(&mut self) {
        for id in std::mem::take(&mut self.late_starts) {
            let listed = self.containers.iter().find(|(_, status)| status.id == id);
            let sandbox = listed.map(|(labels, _)| &labels.run.as_ref().unwrap().sandbox);
            if self.sandboxes.iter().any(|(_, status)| Some(&status.id) == sandbox && status.ready) {
                _ = self.start(&id);
            }
        }
    }

    /// Simulates the runtime's events.
    pub(super) fn deliver_exits(&mut self) {
        for id in self.planner.running() {
            let observation = self.inspect(id);
            let ended = match &observation {
                Observation::Sandbox(observed) => !observed.1.ready,
                Observation::Container(observed) => !is_running(&observed.1),
                Observation::Missing(_) => true,
            };
            self.results.extend(ended.then_some(Input::Observed(observation)));
        }
    }

    /// Performs every action successfully, except those that are `held`. No time passes.
    pub(super) fn run_until(&mut self, held: impl Fn(&Action) -> bool) {
        for _ in 0..1000 {
            self.deliver_exits();
            if let Some(index) = self.pending.iter().position(|action| !held(action)) {
                self.perform(index, CallOutcome::Succeeds);
            } else if self.results.is_empty() {
                return;
            }
            std::mem::take(&mut self.results).into_iter().for_each(|answer| self.handle(answer));
        }
        panic!("the planner does not settle: {:?}", self.pending);
    }

    pub(super) fn run(&mut self) {
        self.run_until(|_| false);
    }

    fn plan(&mut self) {
        let actions = self.planner.poll_actions(self.now);
        self.timeout = self.planner.poll_timeout();
        assert!(self.timeout.is_none_or(|timeout| timeout > self.now), "a deadline in the past would spin");
        self.checkpoint = self.planner.checkpoint().or(self.checkpoint.take());
        for action in actions {
            match action {
                Action::RecordEvent { reason, container, .. } => {
                    self.history.push(format!("{reason} {}", container.unwrap_or_default()).trim_end().to_owned());
                }
                Action::Cancel { container: of, operation } => self.pending.retain(|action| match action {
                    Action::Pull { container } => (container, Operation::Pull) != (&of, operation),
                    Action::RunHook { container, .. } => (container, Operation::Hook) != (&of, operation),
                    _ => true,
                }),
                Action::Probe { .. } => {}
                action => self.pending.push(action),
            }
        }
    }

    pub(super) fn perform(&mut self, index: usize, outcome: CallOutcome) {
        let (takes_effect, succeeds) = (outcome != CallOutcome::Fails, outcome == CallOutcome::Succeeds);
        let answer = match self.pending.remove(index) {
            Action::Relist(known) => Input::Listed(succeeds.then(|| self.list(known))),
            Action::Prepare => Input::Prepared { succeeded: succeeds },
            Action::RunSandbox { attempt } => {
                let created = takes_effect.then(|| self.run_sandbox(attempt)).filter(|_| succeeds);
                Input::SandboxRan(created.ok_or(PodError::new(Reason::FailedCreatePodSandBox, "")))
            }
            Action::StopSandbox(id) => {
                let found = self.sandboxes.iter_mut().filter(|(_, sandbox)| takes_effect && sandbox.id == id);
                found.for_each(|(_, sandbox)| sandbox.ready = false);
                let members = self.containers.iter().filter(|(labels, _)| takes_effect && sandbox_of(labels) == &id);
                Vec::from_iter(members.map(|(_, it)| it.id.clone())).iter().for_each(|member| self.end(member, 137));
                Input::SandboxStopped { id, succeeded: succeeds }
            }
            Action::RemoveSandbox(id) => {
                self.sandboxes.retain(|(_, sandbox)| !takes_effect || sandbox.id != id);
                self.remove_containers(|labels, _| takes_effect && sandbox_of(labels) == &id);
                Input::SandboxRemoved { id, succeeded: succeeds }
            }
            Action::Pull { container } => {
                let image = self.image(&container);
                let result = succeeds.then(Image::default).ok_or(PodError::new(Reason::ErrImagePull, "no"));
                Input::Pulled { container, spec_image: image, result }
            }
            Action::Create(launch) => {
                let created = takes_effect.then(|| self.create(&launch)).filter(|_| succeeds);
                let result = created.map(|id| self.inspect(RuntimeId::Container(id)));
                let result = result.ok_or(PodError::new(Reason::CreateContainerError, "no answer"));
                Input::Created { container: launch.container, result }
            }
            Action::Start { container, id } => {
                let result = if takes_effect { self.start(&id) } else { Err(Error::Failed("refused".to_owned())) };
                let result =
                    if outcome == CallOutcome::TimesOut { Err(Error::Unavailable(String::new())) } else { result };
                let observed = succeeds.then(|| self.inspect(RuntimeId::Container(id.clone())));
                Input::Started { container, id, result, observed }
            }
            Action::Discard(id) => {
                self.containers.retain(|(_, status)| !takes_effect || status.id != id);
                Input::Discarded { id, succeeded: succeeds }
            }
            Action::RunHook { id, hook, .. } => Input::HookEnded { id, hook, succeeded: succeeds },
            Action::Stop { container, id, grace } => {
                self.history.push(format!("stop {container} {}s", grace.as_secs()));
                if takes_effect {
                    self.end(&id, 143);
                }
                Input::Stopped { id: id.clone(), observed: succeeds.then(|| self.inspect(RuntimeId::Container(id))) }
            }
            Action::Release => {
                assert_eq!(self.running(), [""; 0], "released under a running container");
                assert!(self.sandboxes.iter().all(|(_, sandbox)| !sandbox.ready), "released under a sandbox");
                Input::Released { succeeded: succeeds }
            }
            Action::CleanUp => Input::CleanedUp { succeeded: succeeds },
            Action::Probe { .. } | Action::Resize { .. } | Action::Cancel { .. } | Action::RecordEvent { .. } => {
                unreachable!()
            }
        };
        self.results.push(answer);
    }

    fn image(&self, container: &str) -> String {
        let ephemeral = mesolet_pod::ephemeral_containers(&self.pod).into_iter().map(|(spec, _)| spec);
        self.pod.all_containers().cloned().chain(ephemeral).find(|spec| spec.name == container).unwrap().image.unwrap()
    }

    fn labels(&mut self, attempt: u32, run: Option<RunLabels>) -> (String, ContainerLabels) {
        self.created += 1;
        let (uid, pod, grace) = (PodUid::new("uid").unwrap(), self.pod.full_name(), self.pod.grace_period());
        let (incarnation, pod_started) = (String::new(), self.planner.started);
        (
            format!("id{}", self.created),
            ContainerLabels { uid, pod, source: None, incarnation, grace, pod_started, attempt, run },
        )
    }

    fn run_sandbox(&mut self, attempt: u32) -> Observation {
        assert!(self.sandboxes.iter().all(|(_, sandbox)| !sandbox.ready), "two sandboxes");
        let (id, labels) = self.labels(attempt, None);
        let ips = vec![[10, 1, 0, 1 + attempt as u8].into()];
        let status = SandboxStatus { id: SandboxId(id), labels: <_>::default(), created: self.now, ready: true, ips };
        self.sandboxes.push((labels.clone(), status.clone()));
        Observation::Sandbox(Box::new((labels, status)))
    }

    fn create(&mut self, launch: &NewContainer) -> ContainerId {
        let NewContainer { container, attempt, backoff, sandbox, .. } = launch.clone();
        assert!(self.all_runs().all(|(labels, _)| (name(labels), labels.attempt) != (&container, attempt)));
        let image = self.image(&container);
        let (id, labels) = self.labels(attempt, Some(RunLabels { container, sandbox, image: image.clone(), backoff }));
        let (id, state) = (ContainerId(id), ContainerState::Created);
        let status = ContainerStatus {
            id: id.clone(),
            labels: <_>::default(),
            created: self.now,
            state,
            image,
            image_id: "sha".into(),
            security: <_>::default(),
        };
        self.containers.push((labels, status));
        id
    }

    fn start(&mut self, id: &ContainerId) -> Result<(), Error> {
        let is_new = |status: &ContainerStatus| status.id == *id && status.state == ContainerState::Created;
        let index = self.containers.iter().position(|(_, status)| is_new(status));
        let index = index.ok_or_else(|| Error::Failed("gone, or started before".to_owned()))?;
        let labels = self.containers[index].0.clone();
        self.check_start(name(&labels), sandbox_of(&labels));
        self.history.push(format!("start {}", name(&labels)));
        self.has_run.push(name(&labels).to_owned());
        self.containers[index].1.state = ContainerState::Running { started: self.now };
        Ok(())
    }

    fn check_start(&self, container: &str, sandbox: &SandboxId) {
        assert_eq!(self.running_id(container), None, "two instances of {container}");
        let is_side = self.pod.init_containers().iter().any(|init| init.name == container && is_sidecar(init));
        let spec = self.pod.all_containers().find(|it| it.name == container);
        let policy = spec.map_or(RestartPolicy::Never, |spec| self.pod.restart_policy().for_container(spec));
        if policy == RestartPolicy::Never
            && self.pod.all_containers().all(|it| it.restart_policy_rules.is_none())
            && !self.edited.iter().any(|it| it == container)
        {
            assert!(!self.has_run.iter().any(|it| it == container), "{container} runs again under Never");
        }
        for init in self.pod.init_containers().iter().take_while(|init| init.name != container) {
            let here = |labels: &ContainerLabels| {
                name(labels) == init.name && labels.run.as_ref().unwrap().sandbox == *sandbox
            };
            let is_done = self.all_runs().filter(|(labels, _)| here(labels)).any(|(_, run)| match &run.state {
                ContainerState::Exited(exit) => exit.code == 0 || is_sidecar(init),
                ContainerState::Running { .. } => is_sidecar(init),
                _ => false,
            });
            assert!(is_done, "{container} started before {}", init.name);
        }
        let is_plain =
            |name: &&str| self.pod.init_containers().iter().any(|init| init.name == *name && !is_sidecar(init));
        assert!(is_side || !self.running().iter().any(is_plain), "{container} started beside an init container");
    }

    fn end(&mut self, id: &ContainerId, code: i32) {
        for (_, status) in self.containers.iter_mut().filter(|(_, status)| status.id == *id) {
            if let ContainerState::Running { started } = status.state {
                let (reason, message) = (if code == 0 { "Completed" } else { "Error" }.to_owned(), String::new());
                status.state =
                    ContainerState::Exited(Exit { code, reason, message, started: Some(started), finished: self.now });
            }
        }
    }

    fn inspect(&self, id: RuntimeId) -> Observation {
        let sandbox = self.sandboxes.iter().find(|(_, status)| status.id.0 == id.as_str());
        let container = self.containers.iter().find(|(_, status)| status.id.0 == id.as_str());
        (sandbox.cloned().map(Box::new).map(Observation::Sandbox))
            .or(container.cloned().map(Box::new).map(Observation::Container))
            .unwrap_or(Observation::Missing(id))
    }

    fn list(&self, known: KnownState) -> Vec<Observation> {
        let sandboxes = self.sandboxes.iter().filter(|_| !known.creating_sandbox);
        let wanted = |(labels, status): &&(ContainerLabels, ContainerStatus)| {
            known.containers.get(&status.id).map_or(!known.creating.contains(name(labels)), |exited| !exited)
        };
        let containers =
            self.containers.iter().filter(wanted).map(|(_, status)| RuntimeId::Container(status.id.clone()));
        let all = sandboxes.map(|(_, status)| RuntimeId::Sandbox(status.id.clone())).chain(containers);
        let unended =
            known.containers.iter().filter(|(_, exited)| !**exited).map(|(id, _)| RuntimeId::Container(id.clone()));
        all.chain(known.running.iter().cloned()).chain(unended).map(|id| self.inspect(id)).collect()
    }
}

//! A runtime in memory for the planner to drive. It fails any test in which a start breaks the rules.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use mesolet_pod::{PodExt, PodUid, RestartPolicy, is_sidecar};
use mesolet_runtime::{ContainerId, ContainerState, ContainerStatus, Error, Exit, Image, SandboxId, SandboxStatus};

use crate::host::Refusal;
use crate::labels::{ContainerMark, Mark};
use crate::plan::{Action, Checkpoint, Input, Job, Known, Launch, Live, Planner, Recovered, Sighting, Surroundings};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fate {
    Works,
    Fails,
    /// It takes effect, but its answer is lost.
    TimesOut,
}

pub(super) struct World {
    pub(super) now: Timestamp,
    pub(super) pod: Arc<Pod>,
    pub(super) planner: Planner,
    pub(super) wake: Option<Timestamp>,
    pub(super) pending: Vec<Action>,
    /// Answers that are on their way.
    pub(super) answers: Vec<Input>,
    pub(super) containers: Vec<(Mark, ContainerStatus)>,
    pub(super) sandboxes: Vec<(Mark, SandboxStatus)>,
    /// The containers that ran, and have been removed.
    pruned: Vec<(Mark, ContainerStatus)>,
    /// Starts that no one waits for any more, and that the runtime has yet to carry out.
    pub(super) late_starts: Vec<ContainerId>,
    pub(super) checkpoint: Option<Checkpoint>,
    has_run: Vec<String>,
    /// Only a new image may run a container again under `Never`.
    edited: Vec<String>,
    pub(super) from_api_server: bool,
    /// Events, starts and stops, in order.
    pub(super) history: Vec<String>,
    made: u32,
}

fn planner(pod: &Arc<Pod>, from_api_server: bool, recovered: Option<Recovered>, now: Timestamp) -> Planner {
    let longest_restart_wait = Duration::from_secs(300);
    let surroundings = Surroundings {
        node_ip: [10, 0, 0, 1].into(),
        from_api_server,
        under_mesos: false,
        runtime: "test".into(),
        longest_restart_wait,
    };
    let mut planner = Planner::new(pod.clone(), surroundings, recovered, now);
    planner.learn(Input::Admitted(Ok(())), now);
    planner
}

pub(super) fn name(mark: &Mark) -> &str {
    &mark.container.as_ref().unwrap().name
}

fn sandbox_of(mark: &Mark) -> &SandboxId {
    &mark.container.as_ref().unwrap().sandbox
}

fn is_running(status: &ContainerStatus) -> bool {
    matches!(status.state, ContainerState::Running { .. })
}

impl World {
    pub(super) fn new(pod: Arc<Pod>) -> Self {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let planner = planner(&pod, false, None, now);
        let (pending, answers, containers, sandboxes, history) = Default::default();
        let (pruned, late_starts, checkpoint, has_run, edited, from_api_server, wake, made) = Default::default();
        let mut world = Self {
            now,
            pod,
            planner,
            wake,
            pending,
            answers,
            containers,
            sandboxes,
            history,
            made,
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

    /// The starts that it had asked for go on without it.
    pub(super) fn restart_kubelet(&mut self) {
        let started = self.all_runs().filter(|(_, status)| status.state != ContainerState::Created);
        let mut started: Vec<_> =
            started.map(|(mark, it)| (name(mark).to_owned(), (mark.attempt, it.created))).collect();
        started.sort();
        let recovered =
            self.checkpoint.clone().map_or(Recovered::Logs(BTreeMap::from_iter(started)), Recovered::Checkpoint);
        self.planner = planner(&self.pod, self.from_api_server, Some(recovered), self.now);
        for action in std::mem::take(&mut self.pending) {
            if let Action::Start { id, .. } = action {
                self.late_starts.push(id);
            }
        }
        self.answers.clear();
        self.plan();
    }

    pub(super) fn tell(&mut self, input: Input) {
        self.planner.learn(input, self.now);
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
        self.containers.iter().filter(|(_, status)| is_running(status)).map(|(mark, _)| name(mark)).collect()
    }

    pub(super) fn running_id(&self, container: &str) -> Option<ContainerId> {
        let found = self.containers.iter().find(|(mark, status)| name(mark) == container && is_running(status));
        found.map(|(_, status)| status.id.clone())
    }

    pub(super) fn set_image(&mut self, container: &str, image: &str) {
        let spec = Arc::make_mut(&mut self.pod).spec.as_mut().unwrap();
        self.edited.push(container.to_owned());
        let mut all = spec.init_containers.iter_mut().flatten().chain(&mut spec.containers);
        all.find(|spec| spec.name == container).unwrap().image = Some(image.to_owned());
        self.tell(Input::Updated(self.pod.clone()));
    }

    pub(super) fn exit(&mut self, container: &str, code: i32) {
        if let Some(id) = self.running_id(container) {
            self.end(&id, code);
        }
    }

    pub(super) fn kill_sandbox(&mut self) {
        self.sandboxes.iter_mut().for_each(|(_, sandbox)| sandbox.ready = false);
    }

    /// As `docker container prune`: all that does not run goes, also what was only created.
    pub(super) fn prune(&mut self) {
        self.sandboxes.retain(|(_, sandbox)| sandbox.ready);
        self.remove_containers(|_, status| !is_running(status));
    }

    fn remove_containers(&mut self, doomed: impl Fn(&Mark, &ContainerStatus) -> bool) {
        let removed = self.containers.extract_if(.., |(mark, status)| doomed(mark, status));
        self.pruned.extend(removed.filter(|(_, status)| status.state != ContainerState::Created));
    }

    fn all_runs(&self) -> impl Iterator<Item = &(Mark, ContainerStatus)> {
        self.containers.iter().chain(&self.pruned)
    }

    pub(super) fn finish_late_starts(&mut self) {
        for id in std::mem::take(&mut self.late_starts) {
            let listed = self.containers.iter().find(|(_, status)| status.id == id);
            let sandbox = listed.map(|(mark, _)| &mark.container.as_ref().unwrap().sandbox);
            if self.sandboxes.iter().any(|(_, status)| Some(&status.id) == sandbox && status.ready) {
                _ = self.start(&id);
            }
        }
    }

    /// Stands for the runtime's events.
    pub(super) fn notice_exits(&mut self) {
        for live in self.planner.live() {
            let sighting = self.look_at(live);
            let ended = match &sighting {
                Sighting::Sandbox(seen) => !seen.1.ready,
                Sighting::Container(seen) => !is_running(&seen.1),
                Sighting::Missing(_) => true,
            };
            self.answers.extend(ended.then_some(Input::Saw(sighting)));
        }
    }

    /// Lets everything work, with no time passing, but for the actions that are `held`.
    pub(super) fn run_until(&mut self, held: impl Fn(&Action) -> bool) {
        for _ in 0..1000 {
            self.notice_exits();
            if let Some(index) = self.pending.iter().position(|action| !held(action)) {
                self.perform(index, Fate::Works);
            } else if self.answers.is_empty() {
                return;
            }
            std::mem::take(&mut self.answers).into_iter().for_each(|answer| self.tell(answer));
        }
        panic!("the planner does not settle: {:?}", self.pending);
    }

    pub(super) fn run(&mut self) {
        self.run_until(|_| false);
    }

    fn plan(&mut self) {
        let plan = self.planner.plan(self.now);
        assert!(plan.wake.is_none_or(|wake| wake > self.now), "a deadline in the past would spin");
        self.wake = plan.wake;
        self.checkpoint = self.planner.checkpoint().or(self.checkpoint.take());
        for action in plan.actions {
            match action {
                Action::Record { reason, container, .. } => {
                    self.history.push(format!("{reason} {}", container.unwrap_or_default()).trim_end().to_owned());
                }
                Action::Cancel { container: of, job } => self.pending.retain(|action| match action {
                    Action::Pull { container } => (container, Job::Pull) != (&of, job),
                    Action::RunHook { container, .. } => (container, Job::Hook) != (&of, job),
                    _ => true,
                }),
                Action::Probe { .. } => {}
                action => self.pending.push(action),
            }
        }
    }

    pub(super) fn perform(&mut self, index: usize, fate: Fate) {
        let (acts, works) = (fate != Fate::Fails, fate == Fate::Works);
        let answer = match self.pending.remove(index) {
            Action::Relist(known) => Input::Listed(works.then(|| self.list(known))),
            Action::Prepare => Input::Prepared(works),
            Action::RunSandbox { attempt } => {
                let made = acts.then(|| self.run_sandbox(attempt)).filter(|_| works);
                Input::SandboxRan(made.ok_or_else(String::new))
            }
            Action::StopSandbox(id) => {
                let found = self.sandboxes.iter_mut().filter(|(_, sandbox)| acts && sandbox.id == id);
                found.for_each(|(_, sandbox)| sandbox.ready = false);
                let members = self.containers.iter().filter(|(mark, _)| acts && sandbox_of(mark) == &id);
                Vec::from_iter(members.map(|(_, it)| it.id.clone())).iter().for_each(|member| self.end(member, 137));
                Input::SandboxStopped(id, works)
            }
            Action::RemoveSandbox(id) => {
                self.sandboxes.retain(|(_, sandbox)| !acts || sandbox.id != id);
                self.remove_containers(|mark, _| acts && sandbox_of(mark) == &id);
                Input::SandboxRemoved(id, works)
            }
            Action::Pull { container } => {
                let image = self.image(&container);
                let result = works.then(Image::default).ok_or(Refusal::new("ErrImagePull", "no"));
                Input::Pulled { container, image, result }
            }
            Action::Launch(launch) => {
                let made = acts.then(|| self.create(&launch)).filter(|_| works);
                let result = made.map(|id| self.look_at(Live::Container(id)));
                let result = result.ok_or(Refusal::new("CreateContainerError", "no answer"));
                Input::Created { container: launch.container, result }
            }
            Action::Start { container, id } => {
                let result = if acts { self.start(&id) } else { Err(Error::Failed("refused".to_owned())) };
                let result = if fate == Fate::TimesOut { Err(Error::Unavailable(String::new())) } else { result };
                let seen = works.then(|| self.look_at(Live::Container(id.clone())));
                Input::Started { container, id, result, seen }
            }
            Action::Discard(id) => {
                self.containers.retain(|(_, status)| !acts || status.id != id);
                Input::Discarded(id, works)
            }
            Action::RunHook { id, hook, .. } => Input::HookEnded { id, hook, passed: works },
            Action::Stop { container, id, grace } => {
                self.history.push(format!("stop {container} {}s", grace.as_secs()));
                if acts {
                    self.end(&id, 143);
                }
                Input::Stopped(id.clone(), works.then(|| self.look_at(Live::Container(id))))
            }
            Action::Release => {
                assert_eq!(self.running(), [""; 0], "released under a running container");
                assert!(self.sandboxes.iter().all(|(_, sandbox)| !sandbox.ready), "released under a sandbox");
                Input::Released(works)
            }
            Action::Clear => Input::Cleared(works),
            Action::Probe { .. } | Action::Cancel { .. } | Action::Record { .. } => unreachable!(),
        };
        self.answers.push(answer);
    }

    fn image(&self, container: &str) -> String {
        let ephemeral = mesolet_pod::ephemeral_containers(&self.pod).into_iter().map(|(spec, _)| spec);
        self.pod.all_containers().cloned().chain(ephemeral).find(|spec| spec.name == container).unwrap().image.unwrap()
    }

    fn mark(&mut self, attempt: u32, container: Option<ContainerMark>) -> (String, Mark) {
        self.made += 1;
        let (uid, pod, grace) = (PodUid::new("uid").unwrap(), self.pod.full_name(), self.pod.grace_period());
        let (incarnation, pod_started) = (String::new(), self.planner.started());
        (
            format!("id{}", self.made),
            Mark { uid, pod, source: None, incarnation, grace, pod_started, attempt, container },
        )
    }

    fn run_sandbox(&mut self, attempt: u32) -> Sighting {
        assert!(self.sandboxes.iter().all(|(_, sandbox)| !sandbox.ready), "two sandboxes");
        let (id, mark) = self.mark(attempt, None);
        let ips = vec![[10, 1, 0, 1 + attempt as u8].into()];
        let status = SandboxStatus { id: SandboxId(id), labels: <_>::default(), created: self.now, ready: true, ips };
        self.sandboxes.push((mark.clone(), status.clone()));
        Sighting::Sandbox(Box::new((mark, status)))
    }

    fn create(&mut self, launch: &Launch) -> ContainerId {
        let Launch { container, attempt, backoff, sandbox, .. } = launch.clone();
        assert!(self.all_runs().all(|(mark, _)| (name(mark), mark.attempt) != (&container, attempt)));
        let image = self.image(&container);
        let (id, mark) =
            self.mark(attempt, Some(ContainerMark { name: container, sandbox, image: image.clone(), backoff }));
        let (id, labels, state) = (ContainerId(id), <_>::default(), ContainerState::Created);
        let status =
            ContainerStatus { id: id.clone(), labels, created: self.now, state, image, image_id: "sha".into() };
        self.containers.push((mark, status));
        id
    }

    fn start(&mut self, id: &ContainerId) -> Result<(), Error> {
        let is_new = |status: &ContainerStatus| status.id == *id && status.state == ContainerState::Created;
        let index = self.containers.iter().position(|(_, status)| is_new(status));
        let index = index.ok_or_else(|| Error::Failed("gone, or started before".to_owned()))?;
        let mark = self.containers[index].0.clone();
        self.check_start(name(&mark), sandbox_of(&mark));
        self.history.push(format!("start {}", name(&mark)));
        self.has_run.push(name(&mark).to_owned());
        self.containers[index].1.state = ContainerState::Running { started: self.now };
        Ok(())
    }

    fn check_start(&self, container: &str, sandbox: &SandboxId) {
        assert_eq!(self.running_id(container), None, "two instances of {container}");
        let is_side = self.pod.init_containers().iter().any(|init| init.name == container && is_sidecar(init));
        if self.pod.restart_policy() == RestartPolicy::Never
            && !is_side
            && !self.edited.iter().any(|it| it == container)
        {
            assert!(!self.has_run.iter().any(|it| it == container), "{container} runs again under Never");
        }
        for init in self.pod.init_containers().iter().take_while(|init| init.name != container) {
            let here = |mark: &Mark| name(mark) == init.name && mark.container.as_ref().unwrap().sandbox == *sandbox;
            let had_its_turn = self.all_runs().filter(|(mark, _)| here(mark)).any(|(_, run)| match &run.state {
                ContainerState::Exited(exit) => exit.code == 0 || is_sidecar(init),
                ContainerState::Running { .. } => is_sidecar(init),
                _ => false,
            });
            assert!(had_its_turn, "{container} started before {}", init.name);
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

    fn look_at(&self, live: Live) -> Sighting {
        let sandbox = self.sandboxes.iter().find(|(_, status)| status.id.0 == live.id());
        let container = self.containers.iter().find(|(_, status)| status.id.0 == live.id());
        (sandbox.cloned().map(Box::new).map(Sighting::Sandbox))
            .or(container.cloned().map(Box::new).map(Sighting::Container))
            .unwrap_or(Sighting::Missing(live))
    }

    fn list(&self, known: Known) -> Vec<Sighting> {
        let sandboxes = self.sandboxes.iter().filter(|_| !known.making_sandbox);
        let wanted = |(mark, status): &&(Mark, ContainerStatus)| {
            known.containers.get(&status.id).map_or(!known.launching.contains(name(mark)), |exited| !exited)
        };
        let containers = self.containers.iter().filter(wanted).map(|(_, status)| Live::Container(status.id.clone()));
        let all = sandboxes.map(|(_, status)| Live::Sandbox(status.id.clone())).chain(containers);
        let unended =
            known.containers.iter().filter(|(_, exited)| !**exited).map(|(id, _)| Live::Container(id.clone()));
        all.chain(known.live.iter().cloned()).chain(unended).map(|live| self.look_at(live)).collect()
    }
}

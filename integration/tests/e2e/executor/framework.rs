//! A minimal Mesos framework, with which tests launch tasks on the executor by hand.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mesolet_contract::output::{self, Entry, Reader};
use mesolet_contract::{
    EncodedKubeletConfig, ExecutorResponse, ExecutorSpec, Origin, Program, Release, Request, SecretPolicy,
    StatusUpdate, TaskId, digest, task_info,
};
use mesolet_integration::{Machine, Mesos, wait_for};
use mesolet_proto::client::{Auth, ClientEvent, SchedulerClient, Settings};
use mesolet_proto::resources::parse_resources;
use mesolet_proto::v1::framework_info::{Capability, capability};
use mesolet_proto::v1::offer::{Operation, operation};
use mesolet_proto::v1::scheduler::call;
use mesolet_proto::v1::{ExecutorInfo, Filters, FrameworkInfo, Offer, TaskState, TaskStatus};
use serde_json::Value;

use super::{envelope, root};

pub(crate) struct Framework<'m> {
    machine: &'m Machine,
    runtime: tokio::runtime::Runtime,
    client: SchedulerClient,
    spec: ExecutorSpec,
    executor: Option<ExecutorInfo>,
    executors: u64,
    offers: Vec<Offer>,
    statuses: Vec<TaskStatus>,
    answers: Vec<ExecutorResponse>,
}

fn settings(mesos: &Mesos) -> Settings {
    let mut settings = Settings::default();
    if let Some(real) = mesos.real().filter(|real| real.profile().authenticates()) {
        let given = std::collections::BTreeMap::from_iter(real.tester_credentials());
        let secret = std::fs::read_to_string(&given["secret-file"]).unwrap();
        settings.auth = Some(Auth::Basic { principal: given["principal"].clone(), secret });
        [settings.tls.ca, settings.tls.cert, settings.tls.key] =
            ["ca-file", "cert-file", "key-file"].map(|flag| Some(given[flag].as_str().into()));
    }
    settings
}

impl<'m> Framework<'m> {
    pub(crate) fn new(machine: &'m Machine, mesos: &Mesos, executor_flags: &[&str]) -> Self {
        let mut args = vec![format!("--root-dir={}", root(machine).display()), "--temporary-root".to_owned()];
        args.extend(executor_flags.iter().map(|&flag| flag.to_owned()));
        let program = Program::Installed(machine.binary().display().to_string());
        Self {
            machine,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(),
            client: SchedulerClient::new(mesos.master().parse().unwrap(), &settings(mesos)).unwrap(),
            spec: ExecutorSpec { program, args, shutdown_grace: Duration::from_secs(60) },
            executor: None,
            executors: 0,
            offers: Vec::new(),
            statuses: Vec::new(),
            answers: Vec::new(),
        }
    }

    /// Makes the executor use the default root directory, which is not removed when it exits.
    pub(super) fn use_default_root(&mut self) {
        self.spec.args.retain(|arg| !arg.starts_with("--root-dir=") && arg != "--temporary-root");
    }

    /// Receives the master's events, and sends the queued calls. The connection times out after 45 s without this.
    pub(crate) fn poll(&mut self) {
        let subscribe = || {
            let capabilities = vec![Capability { r#type: Some(capability::Type::TaskKillingState.into()) }];
            let (user, name) = ("root".to_owned(), "test".to_owned());
            let framework_info = FrameworkInfo { user, name, checkpoint: Some(true), capabilities, ..<_>::default() };
            call::Subscribe { framework_info, ..<_>::default() }
        };
        self.runtime.block_on(async {
            while let Ok(notice) = tokio::time::timeout(Duration::from_millis(10), self.client.next(subscribe)).await {
                let ClientEvent::Event(event) = notice else { panic!("{notice:?}") };
                self.offers.extend(event.offers.into_iter().flat_map(|offers| offers.offers));
                self.offers.retain(|offer| event.rescind.as_ref().is_none_or(|rescind| rescind.offer_id != offer.id));
                self.answers.extend(event.message.map(|message| ExecutorResponse::decode(&message.data).unwrap()));
                let Some(status) = event.update.map(|update| update.status) else { continue };
                if let Some((agent_id, uuid)) = status.agent_id.clone().zip(status.uuid.clone()) {
                    self.client.send(call::Acknowledge { agent_id, task_id: status.task_id.clone(), uuid });
                }
                if self.statuses.iter().all(|earlier| earlier.uuid != status.uuid) {
                    self.statuses.push(status);
                }
            }
        });
    }

    /// The next task starts another executor.
    pub(crate) fn forget_executor(&mut self) {
        self.executor = None;
    }

    pub(crate) fn launch(&mut self, name: &str, spec: Value) -> TaskId {
        let (id, envelope) = envelope(name, spec, "");
        self.launch_data(&id, envelope.encode(SecretPolicy::Send).unwrap());
        id
    }

    pub(crate) fn launch_data(&mut self, id: &TaskId, data: Vec<u8>) {
        self.client.send(call::Revive::default());
        let offer = wait_for("an offer", || {
            self.poll();
            self.offers.first().cloned()
        });
        let executor = self.executor.get_or_insert_with(|| {
            self.executors += 1;
            self.spec.info(&offer.framework_id, self.executors, parse_resources("cpus:0.1;mem:100").unwrap())
        });
        let resources = parse_resources("cpus:0.2;mem:50").unwrap();
        let task_infos = vec![task_info(id, id.name(), data, offer.agent_id, executor.clone(), resources)];
        let launch = Some(operation::Launch { task_infos });
        self.client.send(call::Accept {
            offer_ids: self.offers.drain(..).map(|offer| offer.id).collect(),
            operations: vec![Operation { r#type: Some(operation::Type::Launch.into()), launch, ..<_>::default() }],
            filters: Some(Filters { refuse_seconds: Some(0.0) }),
        });
        assert!(self.runtime.block_on(self.client.flush()), "the launch did not reach the master");
    }

    pub(crate) fn kill(&mut self, id: &TaskId) {
        self.client.send(call::Kill { task_id: id.to_mesos(), ..<_>::default() });
    }

    fn statuses(&self, id: &TaskId) -> impl Iterator<Item = &TaskStatus> {
        let id = id.to_mesos();
        self.statuses.iter().filter(move |status| status.task_id == id)
    }

    pub(crate) fn messages(&mut self, id: &TaskId) -> Vec<String> {
        self.poll();
        self.statuses(id).map(|status| status.message().to_owned()).collect()
    }

    /// The states that the task has had, without repeats.
    pub(crate) fn states(&mut self, id: &TaskId) -> Vec<TaskState> {
        self.poll();
        let mut states: Vec<_> = self.statuses(id).map(TaskStatus::state).collect();
        states.dedup();
        states
    }

    #[track_caller]
    pub(crate) fn wait_for(&mut self, id: &TaskId, state: TaskState) -> StatusUpdate {
        wait_for(&format!("{state:?} for {id}"), || {
            self.poll();
            let found = self.statuses(id).find(|status| status.state() == state || status.state().is_terminal())?;
            assert_eq!(found.state(), state, "{}", found.message());
            Some(StatusUpdate::from_status(found))
        })
    }

    /// Sets the binary of the next executor.
    pub(crate) fn use_program(&mut self, path: &Path) {
        self.spec.program = Program::Installed(path.display().to_string());
    }

    /// Returns once the executor of `task` has a child of this program.
    pub(crate) fn upgrade(&mut self, task: &TaskId, program: &Path) {
        let release = Release {
            origin: Origin::Path(program.display().to_string()),
            sha256: vec![digest::sha256(fs::File::open(program).unwrap()).unwrap()],
            args: self.spec.args.clone(),
            settings: EncodedKubeletConfig { generation: 1, ..<_>::default() },
            timeout_seconds: 600,
        };
        self.send_message(task, &Request::Upgrade { release, begin: true });
        wait_for("the upgrade", || {
            self.poll();
            fs::read_to_string(self.sandbox(task).join("stderr")).unwrap().contains("the new child has come up")
        });
    }

    fn send_message(&mut self, task: &TaskId, request: &Request) {
        let agent_id = self.statuses(task).next().unwrap().agent_id.clone().unwrap();
        let executor_id = self.executor.as_ref().unwrap().executor_id.clone();
        self.client.send(call::Message { agent_id, executor_id, data: request.encode(SecretPolicy::Send).unwrap() });
    }

    pub(crate) fn request(&mut self, task: &TaskId, request: &Request) -> ExecutorResponse {
        self.send_message(task, request);
        wait_for("an answer", || {
            self.poll();
            self.answers.pop().filter(|answer| answer.is_response_to(request))
        })
    }

    pub(crate) fn sandbox(&self, id: &TaskId) -> PathBuf {
        let status = self.statuses(id).next().unwrap();
        let only = |folder: PathBuf| {
            let mut entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
            entries.find(|path| !path.is_symlink()).unwrap()
        };
        let framework = only(only(self.machine.dir().join("agent/slaves")).join("frameworks"));
        only(framework.join("executors").join(status.executor_id.as_ref().unwrap().as_str()).join("runs"))
    }

    /// What the task's containers have written so far, and `<end>` if that is all.
    pub(crate) fn output(&self, id: &TaskId) -> String {
        let (mut reader, mut text) = (Reader::new(id), String::new());
        while {
            let (path, offset) = reader.next_read();
            let file = fs::read(self.sandbox(id).join(path)).ok();
            let piece = file
                .as_deref()
                .map(|file| file[offset as usize..].chunks(output::MAX_READ_BYTES).next().unwrap_or(&[]));
            for entry in reader.handle_read(piece).unwrap() {
                match entry {
                    Entry::Output { bytes, .. } => text += &String::from_utf8(bytes).unwrap(),
                    Entry::End => text += "<end>",
                    _ => {}
                }
            }
            !reader.caught_up()
        } {}
        text
    }
}

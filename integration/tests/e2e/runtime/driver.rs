//! A stand-in for the kubelet: it drives the runtime interface call by call.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use mesolet_integration::{IMAGE, Machine, wait_for};
use mesolet_pod::{NamespacedName, PodUid};
use mesolet_runtime::*;

pub(super) const TIMEOUT: Duration = Duration::from_secs(90);
/// Runs until it is told to stop, and then exits with 3.
pub(super) const IDLE: &str = "trap 'exit 3' TERM; echo up; sleep 3600 & wait";

/// Blocking calls to a runtime. Dropping it ends all of its async tasks, as the death of a kubelet would.
pub(super) struct Driver<'a> {
    machine: &'a Machine,
    pub runtime: Arc<dyn Runtime>,
    tasks: tokio::runtime::Runtime,
}

pub(super) struct Pod {
    pub spec: SandboxSpec,
    pub id: SandboxId,
    pub ips: Vec<std::net::IpAddr>,
}

pub(super) fn options(machine: &Machine) -> RuntimeOptions {
    match machine.runtime() {
        mesolet_integration::Runtime::Docker => {
            RuntimeOptions { docker_endpoint: Some("unix:///var/run/docker.sock".into()), ..RuntimeOptions::default() }
        }
        mesolet_integration::Runtime::Cri => {
            RuntimeOptions { runtime: Some(RuntimeKind::Cri), ..RuntimeOptions::default() }
        }
    }
}

impl<'a> Driver<'a> {
    pub(super) fn new(machine: &'a Machine) -> Self {
        Self::with(machine, &options(machine))
    }

    pub(super) fn with(machine: &'a Machine, options: &RuntimeOptions) -> Self {
        let tasks = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let runtime = wait_for("the runtime to answer", || tasks.block_on(mesolet_runtime::connect(options)));
        Self { machine, runtime, tasks }
    }

    #[track_caller]
    pub(super) fn wait<T>(&self, call: impl Future<Output = T>) -> T {
        self.tasks.block_on(async { tokio::time::timeout(TIMEOUT, call).await }).unwrap()
    }

    #[track_caller]
    pub(super) fn ok<T>(&self, call: impl Future<Output = Result<T>>) -> T {
        self.wait(call).unwrap()
    }

    /// The message of a call that the runtime must refuse.
    #[track_caller]
    pub(super) fn error_message<T: std::fmt::Debug>(&self, call: impl Future<Output = Result<T>>) -> String {
        match self.wait(call) {
            Err(Error::Failed(message)) => message,
            other => panic!("expected a refusal, got {other:?}"),
        }
    }

    pub(super) fn sandbox_spec(&self, name: &str) -> SandboxSpec {
        let dir = self.machine.dir().join("pods").join(name);
        fs::create_dir_all(dir.join("state")).unwrap();
        let pod = NamespacedName { namespace: "test".into(), name: name.into() };
        SandboxSpec {
            node_key: "node".into(),
            labels: labels(name),
            cgroup_parent: self.machine.cgroup_root().into(),
            log_dir: dir.join("logs"),
            state_dir: dir.join("state"),
            ..SandboxSpec::new(pod, PodUid::new(format!("uid-{name}")).unwrap())
        }
    }

    #[track_caller]
    pub(super) fn run_pod(&self, spec: SandboxSpec) -> Pod {
        let status = self.ok(self.runtime.run_sandbox(&spec));
        assert!(status.ready);
        Pod { spec, id: status.id, ips: status.ips }
    }

    /// The host's network is the quickest to set up.
    #[track_caller]
    pub(super) fn host_network_pod(&self, name: &str) -> Pod {
        self.run_pod(SandboxSpec { host_network: true, hostname: String::new(), ..self.sandbox_spec(name) })
    }

    pub(super) fn shell(&self, name: &str, script: &str) -> ContainerSpec {
        ContainerSpec {
            name: name.into(),
            image_id: self.ok(self.runtime.image(IMAGE)).unwrap().id,
            image: IMAGE.into(),
            command: vec!["sh".into(), "-c".into()],
            args: vec![script.into()],
            log_path: format!("{name}/0.log").into(),
            ..Default::default()
        }
    }

    #[track_caller]
    pub(super) fn create(&self, pod: &Pod, spec: ContainerSpec) -> ContainerId {
        let spec = ContainerSpec { labels: pod.spec.labels.clone(), ..spec };
        self.ok(self.runtime.create_container(&pod.id, &pod.spec, &spec))
    }

    #[track_caller]
    pub(super) fn start(&self, pod: &Pod, spec: ContainerSpec) -> ContainerId {
        let id = self.create(pod, spec);
        self.ok(self.runtime.start_container(&id));
        id
    }

    #[track_caller]
    pub(super) fn state(&self, id: &ContainerId) -> ContainerState {
        self.ok(self.runtime.container(id)).unwrap().state
    }

    #[track_caller]
    pub(super) fn exit(&self, id: &ContainerId) -> Exit {
        wait_for("the container to exit", || match self.wait(self.runtime.container(id)) {
            Ok(Some(ContainerStatus { state: ContainerState::Exited(exit), .. })) => Ok(exit),
            other => Err(format!("{other:?}")),
        })
    }

    /// Runs a container to its successful end, and returns what it printed.
    #[track_caller]
    pub(super) fn output(&self, pod: &Pod, spec: ContainerSpec) -> String {
        let name = spec.name.clone();
        let exit = self.exit(&self.start(pod, spec));
        assert_eq!(exit.code, 0, "{}", pod.text(&name, "stderr"));
        pod.text(&name, "stdout")
    }

    #[track_caller]
    pub(super) fn exec(&self, id: &ContainerId, script: &str) -> String {
        let result = self.ok(self.runtime.exec(id, &["sh", "-c", script].map(String::from), TIMEOUT));
        let output = String::from_utf8(result.output).unwrap();
        assert_eq!(result.code, 0, "{script}: {output}");
        output
    }

    #[track_caller]
    pub(super) fn events(&self) -> BoxStream<'static, Event> {
        let mut events = self.wait(async { self.runtime.events(&Labels::new()) });
        self.expect(&mut events, Event::Connected);
        events
    }

    #[track_caller]
    pub(super) fn expect(&self, events: &mut BoxStream<'static, Event>, wanted: Event) {
        self.wait(async { while events.next().await.unwrap() != wanted {} });
    }
}

impl Pod {
    pub(super) fn log(&self, container: &str) -> PathBuf {
        self.spec.log_dir.join(container).join("0.log")
    }

    pub(super) fn text(&self, container: &str, stream: &str) -> String {
        String::from_utf8(printed(&fs::read(self.log(container)).unwrap(), stream)).unwrap()
    }

    #[track_caller]
    pub(super) fn wait_for_text(&self, container: &str, text: &str) {
        wait_for(&format!("{container} to print {text:?}"), || self.text(container, "stdout").contains(text));
    }
}

/// What a log in the CRI format says was printed on `stream`.
pub(super) fn printed(log: &[u8], stream: &str) -> Vec<u8> {
    let mut text = Vec::new();
    for line in log.split_inclusive(|&byte| byte == b'\n').filter_map(|line| line.strip_suffix(b"\n")) {
        let [time, source, tag, content] = line.splitn(4, |&byte| byte == b' ').collect::<Vec<_>>()[..] else {
            panic!("not a log line: {}", String::from_utf8_lossy(line));
        };
        str::from_utf8(time).unwrap().parse::<jiff::Timestamp>().unwrap();
        if source == stream.as_bytes() {
            text.extend(content);
            text.extend((tag == b"F").then_some(b'\n'));
        }
    }
    text
}

pub(super) fn labels(pod: &str) -> Labels {
    Labels::from([("pod".into(), pod.into())])
}

pub(super) fn changed(id: impl ToString) -> Event {
    Event::Changed { id: id.to_string() }
}

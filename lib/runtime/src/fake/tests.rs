use std::time::Duration;

use futures::{FutureExt, StreamExt};
use mesolet_pod::{NamespacedName, PodUid};

use super::*;
use crate::{
    ContainerService, ContainerSpec, ContainerState, Exit, ImageService, Labels, PortMapping, Protocol, SandboxSpec,
};

struct Fixture {
    runtime: FakeRuntime,
    spec: SandboxSpec,
    sandbox: SandboxId,
    _dir: tempfile::TempDir,
}

impl Fixture {
    async fn new() -> Self {
        let (runtime, dir) = (FakeRuntime::default(), tempfile::tempdir().unwrap());
        runtime.add_image("busybox");
        let pod = NamespacedName { namespace: "test".into(), name: "web".into() };
        let spec = SandboxSpec {
            ports: vec![PortMapping { protocol: Protocol::Tcp, container_port: 80, host_port: 8080, host_ip: None }],
            log_dir: dir.path().into(),
            state_dir: dir.path().into(),
            ..SandboxSpec::new(pod, PodUid::new("uid".to_owned()).unwrap())
        };
        let sandbox = runtime.run_sandbox(&spec).await.unwrap().id;
        Self { runtime, spec, sandbox, _dir: dir }
    }

    async fn create(&self, name: &str) -> Result<ContainerId> {
        let spec =
            ContainerSpec { name: name.into(), image_id: "busybox".into(), log_path: name.into(), ..<_>::default() };
        self.runtime.create_container(&self.sandbox, &self.spec, &spec).await
    }

    async fn start(&self, name: &str) -> ContainerId {
        let id = self.create(name).await.unwrap();
        self.runtime.start_container(&id).await.unwrap();
        id
    }

    async fn exit_of(&self, id: &ContainerId) -> (i32, String) {
        match self.runtime.container(id).await.unwrap().unwrap().state {
            ContainerState::Exited(Exit { code, reason, .. }) => (code, reason),
            state => panic!("{state:?}"),
        }
    }
}

#[tokio::test]
async fn an_exit_is_announced_and_the_container_cannot_start_again() {
    let pod = Fixture::new().await;
    let mut events = pod.runtime.events(&Labels::new());
    let id = pod.start("main").await;
    pod.runtime.exit(&pod.runtime.wait_until_running("main").await, 7);
    assert_eq!(events.next().await, Some(Event::Connected));
    assert_eq!(events.next().await, Some(Event::Changed { id: id.0.clone() }));
    assert!(pod.runtime.start_container(&id).await.is_err());
    assert_eq!(pod.exit_of(&id).await, (7, "Error".into()));
}

#[tokio::test]
async fn a_name_stays_taken_until_its_owner_is_removed() {
    let pod = Fixture::new().await;
    let id = pod.create("main").await.unwrap();
    assert!(pod.create("main").await.is_err());
    pod.runtime.remove_container(&id).await.unwrap();
    pod.create("main").await.unwrap();

    pod.runtime.stop_sandbox(&pod.sandbox).await.unwrap();
    assert!(pod.runtime.run_sandbox(&pod.spec).await.is_err());
    pod.runtime.remove_sandbox(&pod.sandbox).await.unwrap();
    pod.runtime.run_sandbox(&pod.spec).await.unwrap();
}

#[tokio::test]
async fn a_host_port_stays_taken_until_its_sandbox_stops() {
    let pod = Fixture::new().await;
    let next = SandboxSpec { attempt: 1, ..pod.spec.clone() };
    assert!(pod.runtime.run_sandbox(&next).await.is_err());
    pod.runtime.stop_sandbox(&pod.sandbox).await.unwrap();
    pod.runtime.run_sandbox(&next).await.unwrap();
}

#[tokio::test]
async fn stopping_a_sandbox_kills_its_containers_and_admits_no_more() {
    let pod = Fixture::new().await;
    let id = pod.start("main").await;
    pod.runtime.stop_sandbox(&pod.sandbox).await.unwrap();
    assert_eq!(pod.exit_of(&id).await.0, 137);
    assert!(pod.create("late").await.is_err());
    assert!(pod.runtime.exec(&id, &[], Duration::MAX).await.is_err());
}

#[tokio::test]
async fn a_refused_start_leaves_a_start_error() {
    let pod = Fixture::new().await;
    let id = pod.create("main").await.unwrap();
    pod.runtime.inject(Method::StartContainer, Fault::Fail(Error::Failed("no such file".into())));
    assert!(pod.runtime.start_container(&id).await.is_err());
    assert_eq!(pod.exit_of(&id).await, (128, "StartError".into()));
}

#[tokio::test]
async fn a_call_whose_response_is_lost_takes_effect() {
    let pod = Fixture::new().await;
    pod.runtime.inject(Method::CreateContainer, Fault::LoseResponse);
    assert!(matches!(pod.create("main").await, Err(Error::Unavailable(_))));
    assert_eq!(pod.runtime.containers().len(), 1);
}

#[tokio::test]
async fn a_blocked_call_is_recorded_and_takes_effect_when_released() {
    let pod = Fixture::new().await;
    let guard = pod.runtime.block(Method::CreateContainer);
    let release = async {
        pod.runtime.wait_for_calls(Method::CreateContainer, 1).await;
        assert!(pod.runtime.containers().is_empty());
        drop(guard);
    };
    tokio::join!(pod.create("main"), release).0.unwrap();
    assert_eq!(pod.runtime.calls_of(Method::CreateContainer), ["main"]);
}

#[tokio::test(start_paused = true)]
async fn a_container_that_ignores_the_stop_signal_is_killed_after_the_shortest_grace_period() {
    let pod = Fixture::new().await;
    pod.runtime.set_process("main", Process::IgnoresStopSignal);
    let (id, began) = (pod.start("main").await, tokio::time::Instant::now());
    let stop = |seconds| pod.runtime.stop_container(&id, Duration::from_secs(seconds));
    tokio::try_join!(stop(30), stop(5)).unwrap();
    assert_eq!((began.elapsed().as_secs(), pod.exit_of(&id).await.0), (5, 137));
}

#[tokio::test]
async fn an_exit_while_the_daemon_is_down_is_not_announced() {
    let pod = Fixture::new().await;
    let id = pod.start("main").await;
    pod.runtime.stop_daemon();
    let mut events = pod.runtime.events(&Labels::new());
    pod.runtime.exit(&id, 0);
    assert!(matches!(pod.runtime.container(&id).await, Err(Error::Unavailable(_))));
    pod.runtime.start_daemon();
    assert_eq!(events.next().await, Some(Event::Connected));
    assert_eq!(events.next().now_or_never(), None);
}

#[tokio::test]
async fn a_private_image_is_pulled_only_with_its_credentials() {
    let runtime = FakeRuntime::default();
    let auth = RegistryAuth { username: "user".into(), ..RegistryAuth::default() };
    let image = runtime.publish_image("r.example/app", Some(auth.clone()));
    assert!(runtime.pull_image("r.example/app", None, &|_| {}).await.is_err());
    assert_eq!(runtime.image("r.example/app").await, Ok(None));
    runtime.pull_image("r.example/app:latest", Some(&auth), &|_| {}).await.unwrap();
    assert_eq!(runtime.image("r.example/app").await, Ok(Some(image)));
}

#[tokio::test]
async fn an_image_cannot_be_removed_while_a_container_uses_it() {
    let pod = Fixture::new().await;
    pod.create("main").await.unwrap();
    assert!(pod.runtime.remove_image("busybox").await.is_err());
    pod.runtime.prune();
    pod.runtime.remove_image("busybox").await.unwrap();
    assert!(pod.create("main").await.is_err());
}

//! What the runtime itself takes: the calls that start a pod, with no API server, volume or status.

use std::fs;
use std::sync::Arc;
use std::time::Instant;

use futures::StreamExt;
use mesolet_integration::{IMAGE, Machine};
use mesolet_pod::{NamespacedName, PodUid};
use mesolet_runtime::{ContainerId, ContainerSpec, Event, Labels, Runtime, RuntimeOptions, SandboxId, SandboxSpec};

use crate::{BATCH, INITS, Measure, SERVER, Samples, Trial};

/// Quicker than one by one, and than all at once.
const AT_ONCE: usize = 4;

pub(crate) struct Floor<'m> {
    machine: &'m Machine,
    runtime: Arc<dyn Runtime>,
    tasks: tokio::runtime::Runtime,
    image: String,
    made: usize,
}

impl<'m> Floor<'m> {
    pub(crate) fn new(machine: &'m Machine) -> Self {
        let tasks = tokio::runtime::Runtime::new().unwrap();
        let runtime = mesolet_integration::wait_for("the runtime", || {
            tasks.block_on(mesolet_runtime::connect(&RuntimeOptions::default()))
        });
        let image = tasks.block_on(runtime.image(IMAGE)).unwrap().unwrap().id;
        Self { machine, runtime, tasks, image, made: 0 }
    }

    pub(crate) fn run(&mut self, trial: Trial) -> Samples {
        let (measure, count, inits) = match trial {
            Trial::Lifecycle => (Measure::Ready, 1, 0),
            Trial::Inits => (Measure::ReadyAfterInits, 1, INITS),
            Trial::Batch(BATCH) => (Measure::AllReady(BATCH), BATCH, 0),
            _ => return Vec::new(),
        };
        self.made += count;
        let specs = Vec::from_iter((self.made - count..self.made).map(|number| self.sandbox(number)));
        self.tasks.block_on(async {
            let start = Instant::now();
            let starting = futures::stream::iter(&specs).map(|spec| self.start(spec, inits));
            let pods: Vec<_> = starting.buffer_unordered(AT_ONCE).collect().await;
            let time = start.elapsed();
            let remove = async |(sandbox, containers): (SandboxId, Vec<ContainerId>)| {
                for container in containers {
                    self.runtime.remove_container(&container).await.unwrap();
                }
                self.runtime.remove_sandbox(&sandbox).await.unwrap();
            };
            futures::stream::iter(pods).for_each_concurrent(AT_ONCE, remove).await;
            vec![(measure, time.as_secs_f64() * 1000.0)]
        })
    }

    async fn start(&self, spec: &SandboxSpec, inits: usize) -> (SandboxId, Vec<ContainerId>) {
        let mut events = (inits > 0).then(|| self.runtime.events(&Labels::new()));
        if let Some(events) = &mut events {
            while events.next().await != Some(Event::Connected) {}
        }
        let (sandbox, mut containers) = (self.runtime.run_sandbox(spec).await.unwrap().id, Vec::new());
        for number in 0..=inits {
            let container = ContainerSpec {
                name: format!("c{number}"),
                image_id: self.image.clone(),
                image: IMAGE.into(),
                command: ["sh", "-c", if number < inits { "true" } else { SERVER }].map(str::to_owned).into(),
                log_path: spec.log_dir.join(format!("{number}.log")),
                ..<_>::default()
            };
            let id = self.runtime.create_container(&sandbox, spec, &container).await.unwrap();
            self.runtime.start_container(&id).await.unwrap();
            if let Some(events) = events.as_mut().filter(|_| number < inits) {
                while events.next().await != Some(Event::Changed { id: id.to_string() }) {}
            }
            containers.push(id);
        }
        (sandbox, containers)
    }

    fn sandbox(&self, number: usize) -> SandboxSpec {
        let name = format!("floor{number}");
        let dir = std::path::Path::new("/var/lib/floor").join(&name);
        fs::create_dir_all(&dir).unwrap();
        let pod = NamespacedName { namespace: "default".into(), name: name.clone() };
        SandboxSpec {
            node_key: "floor".into(),
            cgroup_parent: self.machine.cgroup_root().into(),
            log_dir: dir.clone(),
            state_dir: dir,
            ..SandboxSpec::new(pod, PodUid::new(name).unwrap())
        }
    }
}

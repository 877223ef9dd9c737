//! The trials, on a stack with an API server.

use std::fs::OpenOptions;
use std::thread;
use std::time::Duration;

use jiff::Timestamp;
use mesolet_integration::{IMAGE, Machine, wait_for};
use nix::sys::stat::Mode;
use serde_json::{Value, json};

use crate::api::{self, Api};
use crate::stacks::Stack;
use crate::{BATCH, INITS, Measure, SERVER, Samples, Trial, usage};

/// For the events and status writes that trail a start.
const SETTLE: Duration = Duration::from_secs(10);

pub(crate) struct Trials<'a> {
    machine: &'a Machine,
    stack: &'a Stack<'a>,
    api: Api,
    made: usize,
}

fn container(name: &str, script: &str) -> Value {
    json!({"name": name, "image": IMAGE, "imagePullPolicy": "IfNotPresent", "command": ["sh", "-c", script]})
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

impl<'a> Trials<'a> {
    pub(crate) fn new(machine: &'a Machine, stack: &'a Stack<'a>) -> Self {
        Self { machine, stack, api: Api::new(&stack.plane), made: 0 }
    }

    /// New pods with this spec. Admission gives each a service account's token.
    fn pods(&mut self, count: usize, spec: &Value) -> Vec<Value> {
        self.made += count;
        let pod = |number| json!({"metadata": {"name": format!("p{number}")}, "spec": spec});
        (self.made - count..self.made).map(pod).collect()
    }

    pub(crate) fn run(&mut self, trial: Trial) -> Samples {
        let mut spec = json!({"containers": [container("main", SERVER)]});
        let samples = match trial {
            Trial::Lifecycle => {
                let (pods, before) = (self.pods(1, &spec), self.stack.requests());
                let ready = self.api.create(&pods);
                // Without a random pause, the deletion would always come at the same phase of upstream's relist.
                thread::sleep(Duration::from_millis(fastrand::u64(200..1200)));
                let gone = self.api.delete(&pods);
                self.wait_until_empty();
                let requests = (self.stack.requests() - before) as f64;
                vec![(Measure::Ready, millis(ready)), (Measure::Gone, millis(gone)), (Measure::Requests, requests)]
            }
            Trial::Inits => {
                spec["initContainers"] = (0..INITS).map(|number| container(&format!("init{number}"), "true")).collect();
                self.with_pods(1, &spec, |_, ready| vec![(Measure::ReadyAfterInits, ready)])
            }
            Trial::Exit => self.exit(),
            Trial::Trace if self.stack.is_mesolet() => self.trace(&spec, Measure::Stage).1,
            Trial::Cold if self.stack.end_executor() => {
                let (ready, stages) = self.trace(&spec, Measure::ColdStage);
                [vec![(Measure::ReadyWhenCold, ready)], stages].concat()
            }
            Trial::Batch(count) if count == BATCH || self.stack.is_mesolet() => self.batch(count, &spec),
            Trial::Probes => {
                spec["containers"][0]["readinessProbe"] =
                    json!({"httpGet": {"port": 80, "path": "/group"}, "periodSeconds": 1});
                self.with_pods(BATCH, &spec, |own, _| {
                    thread::sleep(SETTLE);
                    vec![(Measure::ProbingCpu, usage::cpu(&own.stack.node_processes()))]
                })
            }
            Trial::Cold | Trial::Trace | Trial::Batch(_) => Vec::new(),
        };
        self.wait_until_empty();
        samples
    }

    /// `measure` is given how long the pods took to be ready.
    fn with_pods(&mut self, count: usize, spec: &Value, measure: impl FnOnce(&Self, f64) -> Samples) -> Samples {
        let pods = self.pods(count, spec);
        let samples = measure(self, millis(self.api.create(&pods)));
        self.api.delete(&pods);
        samples
    }

    fn batch(&mut self, count: usize, spec: &Value) -> Samples {
        let node = self.stack.node_processes();
        let before = usage::cpu_time(&node);
        self.with_pods(count, spec, |_, ready| {
            let mut samples = vec![
                (Measure::AllReady(count), ready),
                (Measure::StartingCpu(count), (usage::cpu_time(&node) - before) / count as f64),
                (Measure::MemoryAtOnce(count), usage::memory(&node)),
            ];
            if count == BATCH {
                thread::sleep(SETTLE);
                samples.extend([(Measure::IdleCpu, usage::cpu(&node)), (Measure::Memory, usage::memory(&node))]);
            }
            samples
        })
    }

    /// The time to Ready, and the trace that a user can ask for, with each stage counted from the request.
    fn trace(&mut self, spec: &Value, measure: fn(&'static str) -> Measure) -> (f64, Samples) {
        let mut pods = self.pods(1, spec);
        pods[0]["metadata"]["annotations"] = json!({"k8s.mesosphere.io/trace-start": "true"});
        let (asked, ready) = self.api.create_one(&pods[0]);
        let name = pods[0]["metadata"]["name"].as_str().unwrap();
        let traces = wait_for("both traces", || Some(self.api.messages(name, "StartTrace")).filter(|it| it.len() == 2));
        self.api.delete(&pods);
        let mut stages = vec![("the watch shows Ready".to_owned(), millis(ready))];
        for trace in traces {
            let who = if trace.contains("launched") { "scheduler" } else { "kubelet" };
            let (seen, rest) = trace.strip_prefix("seen at ").unwrap().split_once(": ").unwrap();
            let seen = seen.parse::<Timestamp>().unwrap().duration_since(asked).as_millis_f64();
            let later = rest.split(", ").map(|stage| stage.strip_suffix(" ms").unwrap().split_once(" +").unwrap());
            let all = [("seen", "0")].into_iter().chain(later);
            stages.extend(all.map(|(stage, time)| (format!("{who}: {stage}"), seen + time.parse::<f64>().unwrap())));
        }
        (millis(ready), stages.into_iter().map(|(stage, time)| (measure(stage.leak()), time)).collect())
    }

    /// The container reads a pipe, and so exits when the benchmark closes it.
    fn exit(&mut self) -> Samples {
        let pipe = self.machine.dir().join(format!("pipe{}", self.made));
        nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
        let mut main = container("main", "exec cat /pipe");
        main["volumeMounts"] = json!([{"name": "pipe", "mountPath": "/pipe"}]);
        let volumes = [json!({"name": "pipe", "hostPath": {"path": pipe}})];
        self.with_pods(1, &json!({"restartPolicy": "Never", "containers": [main], "volumes": volumes}), |own, _| {
            let writer = OpenOptions::new().write(true).open(&pipe).unwrap();
            thread::sleep(Duration::from_millis(fastrand::u64(200..1200)));
            vec![(Measure::Succeeded, millis(own.api.time(1, api::succeeded, async { drop(writer) })))]
        })
    }

    /// Keeps one side's cleanup out of the next side's measurement.
    fn wait_until_empty(&self) {
        wait_for("the containers to stop", || self.machine.containers().iter().all(|it| !it.running));
    }
}

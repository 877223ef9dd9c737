//! A whole cluster, by `mesolet local up`.

use std::any::Any;
use std::fs;
use std::net::TcpStream;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::acls::TESTER;
use crate::kubectl::Kubectl;
use crate::machine::Machine;
use crate::process::Output;
use crate::real_mesos::RealMesos;
use crate::runtime::Runtime;
use crate::settings::mesos_installation;
use crate::wait::wait_for;
use crate::{http, image, system};

/// In the machine's memory, where the daemons' syncs cost nothing.
const DIR: &str = "/var/lib/cluster";
/// Where a real master stands for election: at the machine's address, as the hosts see it.
const ELECTION: &str = "zk://10.201.0.254:2181/mesos";
const LINES_SHOWN: usize = 30;

/// A local cluster. Its nodes are `agent-1`, `agent-2`, ... at 10.201.0.2, 10.201.0.3, ...; the control plane is at
/// 10.201.0.1. The test's thread reaches those addresses, but no pod and no Service.
pub struct Cluster<'m> {
    kubectl: Kubectl<'m>,
}

impl Machine {
    /// Starts an offline cluster, with the test image on every agent. The machine needs no runtime of its own. `flags`
    /// are for `up`, such as `--arg=scheduler=--strategy=spread` or `--arg=agent-1/agent=--resources=cpus:4`.
    pub fn start_cluster(&self, runtime: Runtime, agents: u8, flags: &[&str]) -> Cluster<'_> {
        let cluster = self.cluster();
        let runtime = if runtime == Runtime::Docker { "--runtime=docker" } else { "--runtime=cri" };
        let agents = format!("--agents={agents}");
        let mut mesos = Vec::new();
        if mesos_installation().is_some() {
            let real = self.real_mesos();
            self.set_zookeeper_url(ELECTION);
            let given = real.credentials().into_iter().chain([("master", ELECTION.to_owned())]);
            mesos.extend(given.map(|(flag, value)| format!("--arg=scheduler=--{flag}={value}")));
            mesos.push(format!("--mesos-program={}", real.program().display()));
        }
        let mesos = Vec::from_iter(mesos.iter().map(String::as_str));
        cluster.local("up", &[&["--offline", runtime, &agents], flags, &mesos].concat()).success();
        let archive = self.write("image.tar", image::archive());
        cluster.local("load", &["--archive", archive.to_str().unwrap()]).success();
        cluster
    }

    /// The machine's cluster, with nothing started.
    pub fn cluster(&self) -> Cluster<'_> {
        assert!(self.host.is_some(), "a cluster needs a machine with a network of its own");
        Cluster { kubectl: Kubectl { machine: self, kubeconfig: PathBuf::from(DIR).join("kubeconfig") } }
    }
}

impl<'m> Deref for Cluster<'m> {
    type Target = Kubectl<'m>;

    fn deref(&self) -> &Self::Target {
        &self.kubectl
    }
}

impl Cluster<'_> {
    /// The cluster's directory. It is visible on every host, at the same path.
    pub fn dir(&self) -> PathBuf {
        DIR.into()
    }

    /// `mesolet local VERB --dir ... ARGS`
    pub fn local_command(&self, verb: &str, args: &[&str]) -> Command {
        self.machine.mesolet(&[&["local", verb, "--dir", DIR], args].concat())
    }

    #[track_caller]
    pub fn local(&self, verb: &str, args: &[&str]) -> Output {
        self.machine.output(self.local_command(verb, args))
    }

    /// Runs a program on `control` or an agent.
    #[track_caller]
    pub fn on(&self, host: &str, command: &[&str]) -> Output {
        self.local("exec", &[&[host], command].concat())
    }

    /// SIGKILL for a part, such as `scheduler`, `kube-apiserver`, `master`, `agent-1/agent` or `agent-1/dockerd`.
    #[track_caller]
    pub fn stop(&self, part: &str) {
        self.local("stop", &[part]).success();
    }

    /// Returns when the part's process exists, which is before it answers.
    #[track_caller]
    pub fn start(&self, part: &str) {
        self.local("start", &[part]).success();
    }

    /// Kills and starts the master and every agent, so that they read their ACLs again. Returns when the agents that
    /// were connected are connected again.
    #[track_caller]
    pub fn restart_mesos(&self) {
        let connected = || {
            let agents = self.mesos("GET_AGENTS");
            agents["agents"].as_array().into_iter().flatten().filter(|agent| agent["active"] == true).count()
        };
        let before = connected();
        ["agent", "master"].into_iter().for_each(|part| self.stop(part));
        ["master", "agent"].into_iter().for_each(|part| self.start(part));
        wait_for("the master to listen", || TcpStream::connect(self.master()));
        wait_for("the agents to rejoin", || connected() >= before);
    }

    /// `None` for the local Mesos.
    pub fn real(&self) -> Option<&RealMesos> {
        self.machine.real_mesos.get()
    }

    /// All that a part has written, such as `("control", "scheduler")`.
    pub fn log(&self, host: &str, part: &str) -> String {
        String::from_utf8_lossy(&fs::read(format!("{DIR}/hosts/{host}/logs/{part}.log")).unwrap()).into_owned()
    }

    /// `host:port`
    pub fn master(&self) -> &'static str {
        "10.201.0.1:5050"
    }

    /// For `--master`.
    pub fn master_url(&self) -> &str {
        self.machine.real_mesos.get().map_or(self.master(), |_| ELECTION)
    }

    /// Subscribes a framework that holds its offers and never answers them, until the result is dropped.
    pub fn subscribe(&self, name: &str) -> Box<dyn Any> {
        let call = json!({"type": "SUBSCRIBE", "subscribe": {"framework_info": {"user": "root", "name": name}}});
        let (master, path) = (self.master(), "/api/v1/scheduler");
        let headers = [("Content-Type", "application/json"), ("Accept", "application/json")];
        match self.machine.real_mesos.get() {
            Some(real) => Box::new(self.machine.spawn(real.curl(TESTER, master, path, Some(&call)))),
            None => Box::new(http::open(master, "POST", path, &headers, call.to_string().as_bytes()).unwrap()),
        }
    }

    /// The result of an operator call that takes no argument, such as `GET_TASKS`.
    #[track_caller]
    pub fn mesos(&self, kind: &str) -> Value {
        self.call_master(&json!({"type": kind}))[kind.to_lowercase()].take()
    }

    /// Any operator call; `null` if it has no result.
    #[track_caller]
    pub fn call_master(&self, call: &Value) -> Value {
        self.machine.call_mesos(self.master(), call)
    }

    /// Waits until Mesos's live tasks and the pods that are bound and have not ended match one to one. An extra
    /// task must name the task of such a pod.
    #[track_caller]
    pub fn assert_tasks_match_pods(&self) {
        wait_for("tasks and pods to match", || {
            let live = |task: &&Value| {
                ["TASK_STAGING", "TASK_STARTING", "TASK_RUNNING", "TASK_KILLING"].iter().any(|it| task["state"] == *it)
            };
            let tasks = self.mesos("GET_TASKS");
            let tasks = tasks["tasks"].as_array().into_iter().flatten().filter(live);
            let (extras, tasks): (Vec<_>, Vec<_>) = tasks.partition(|task| task["name"] == "mesolet-extra");
            let mut tasks = Vec::from_iter(tasks.iter().map(|task| task["task_id"]["value"].to_string()));
            let parents = extras.iter().map(|task| task["labels"]["labels"][0]["value"].to_string());
            tasks.extend(Vec::from_iter(parents.filter(|parent| !tasks.contains(parent))));
            let mut pods = self.list("pods -A");
            pods.retain(|pod| {
                let ended = pod["status"]["phase"] == "Succeeded" || pod["status"]["phase"] == "Failed";
                !ended && pod["spec"]["nodeName"].is_string()
            });
            let mut named = Vec::from_iter(
                pods.iter().map(|pod| pod["metadata"]["annotations"]["k8s.mesosphere.io/task-id"].to_string()),
            );
            tasks.sort();
            named.sort();
            if tasks == named { Ok(()) } else { Err(format!("tasks {tasks:?}, but pods name {named:?}")) }
        });
    }

    /// Prints the last lines of mesolet's own logs. The upstream programs' logs are long, and seldom show the cause.
    fn show_logs(&self) {
        let hosts = fs::read_dir(format!("{DIR}/hosts")).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut files =
            Vec::from_iter(hosts.flat_map(|host| ["logs", "agent"].map(|it| system::walk(&host.join(it)))).flatten());
        files.retain(|file| {
            ["scheduler.log", "agent.log", "host.log", "stderr"].iter().any(|name| file.ends_with(name))
        });
        files.sort();
        for file in files {
            let text = fs::read_to_string(&file).unwrap_or_default();
            let lines = Vec::from_iter(text.lines());
            eprintln!("--- {}\n{}", file.display(), lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n"));
        }
    }
}

/// This only shows logs: the cluster is stopped when its machine is removed.
impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        if self.machine.test_has_failed() {
            self.show_logs();
        }
    }
}

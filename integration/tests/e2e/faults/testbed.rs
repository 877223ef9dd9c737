//! A cluster of two agents, made for faults. Faults hit `agent-1` and the control plane, and never `agent-2`.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, fs, thread};

use mesolet_integration::{
    Api, Cluster, ClusterHost, Machine, ProcessInfo, Registry, RegistryProxy, Runtime, Signal, wait_for,
};
use serde_json::{Value, json};

use super::held_launch::HeldLaunch;
use super::monitor::Monitor;
use super::{symptoms, workload};

pub(super) const AGENTS: [&str; 2] = ["agent-1", "agent-2"];
/// Where the kubelet, the runtime and the pods' logs share a small disk on `agent-1`.
pub(super) const DISK: &str = "/var/lib/disk";

/// The cells' durations are chosen against these timeouts.
const TIMEOUTS: [&str; 7] = [
    "master=--agent-ping-timeout=2secs",
    "master=--max-agent-ping-timeouts=12",
    "agent=--executor-reregistration-timeout=8secs",
    "agent=--recovery-timeout=40secs",
    "kube-controller-manager=--node-monitor-grace-period=35s",
    "scheduler=--eviction-pressure-transition-period=5s",
    "scheduler=--leader-elect-lease-duration=12s",
];
const EXECUTOR_TIMEOUTS: [(&str, &str); 2] = [("MESOLET_HANG_TIMEOUT", "12s"), ("MESOLET_BIND_TIMEOUT", "40s")];

pub(super) struct Testbed<'m> {
    pub(super) machine: &'m Machine,
    pub(super) runtime: Runtime,
    pub(super) api: Api,
    pub(super) cluster: Cluster<'m>,
    pub(super) registry: Registry,
    pub(super) registry_proxy: RegistryProxy,
    pub(super) monitor: Monitor,
    held_launch: HeldLaunch,
    hosts: Mutex<Vec<(&'static str, Arc<ClusterHost<'m>>)>>,
    serial: AtomicUsize,
}

impl<'m> Testbed<'m> {
    /// Returns with the service pods serving.
    pub(super) fn start(machine: &'m Machine, runtime: Runtime, elect_leader: bool) -> Self {
        let mut args = Vec::from(TIMEOUTS.map(str::to_owned));
        args.push("agent=--resources=cpus:8;mem:8192".to_owned());
        args.push(format!("scheduler=--leader-elect={elect_leader}"));
        for agent in AGENTS {
            let mut variables = json!({"PATH": path_of(machine), "MESOLET_CGROUP_ROOT": cgroup_of(machine, agent)});
            EXECUTOR_TIMEOUTS.iter().for_each(|(name, value)| variables[name] = json!(value));
            env::var("MESOLET_LOG_LEVEL").into_iter().for_each(|level| variables["MESOLET_LOG_LEVEL"] = level.into());
            args.push(format!("{agent}/agent=--executor-environment-variables={variables}"));
        }
        let args = Vec::from_iter(args.iter().map(|arg| format!("--arg={arg}")));
        let cluster = machine.start_cluster(runtime, 2, &Vec::from_iter(args.iter().map(String::as_str)));
        give_small_disk(&cluster, runtime);
        wrap_runc(machine, &cluster);
        let hosts = ["control", AGENTS[0], AGENTS[1]].map(|name| (name, cluster.host(name).into()));
        let testbed = Self {
            machine,
            runtime,
            api: cluster.api(),
            registry: machine.start_registry(),
            registry_proxy: RegistryProxy::default(),
            monitor: Monitor::start(AGENTS.map(|agent| cgroup_of(machine, agent))),
            held_launch: HeldLaunch::default(),
            hosts: Vec::from(hosts).into(),
            serial: AtomicUsize::new(0),
            cluster,
        };
        AGENTS.iter().for_each(|agent| testbed.relay_registry(agent));
        testbed.process(AGENTS[0], "kube-proxy", None);
        workload::install(&testbed);
        testbed
    }

    /// Runtimes speak plain HTTP only to a registry on their own loopback.
    fn relay_registry(&self, agent: &str) {
        let port = self.registry.address().rsplit(':').next().unwrap().parse().unwrap();
        self.registry_proxy.serve(self.host(agent).listen(port), self.registry.address());
    }

    pub(super) fn host(&self, name: &str) -> Arc<ClusterHost<'m>> {
        self.hosts.lock().unwrap().iter().find(|(known, _)| *known == name).unwrap().1.clone()
    }

    /// Starts a host that has died, with an empty disk.
    pub(super) fn boot(&self, agent: &'static str) {
        if self.cluster.real().is_some() {
            // The hosts share one kernel, and so one boot ID. Apache Mesos must see a new one, or it takes the PIDs
            // that it has stored for those of live executors.
            let stored = self.meta_dir(agent).join("boot_id");
            assert!(stored.is_file(), "the agent has stored no {}", stored.display());
            fs::write(stored, "an-earlier-boot").unwrap();
        }
        self.cluster.local("up", &[]).success();
        let host = self.cluster.host(agent).into();
        self.hosts.lock().unwrap().insert(0, (agent, host));
        self.relay_registry(agent);
    }

    /// Makes the agent take a new ID once it has shut down.
    ///
    /// Apache Mesos's agent keeps its ID through every shutdown (`Slave::shutdown` and `Slave::finalize` leave it), and
    /// one that was marked gone is refused at each start until the operator removes this link.
    pub(super) fn forget_agent_id(&self, agent: &str) {
        if self.cluster.real().is_some() {
            fs::remove_file(self.meta_dir(agent).join("slaves/latest")).unwrap();
        }
    }

    fn meta_dir(&self, agent: &str) -> PathBuf {
        self.cluster.dir().join(format!("hosts/{agent}/agent/meta"))
    }

    pub(super) fn next_serial(&self) -> usize {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    /// `child`, `warden`, `supervisor`, `agent`, `master`, `scheduler`, or an upstream program's name.
    pub(super) fn processes(&self, host: &str, name: &str) -> Vec<ProcessInfo> {
        let mut all = self.host(host).processes();
        all.retain(|process| role(process) == Some(name));
        all
    }

    /// Waits until there is just one, and it is not `former`.
    #[track_caller]
    pub(super) fn process(&self, host: &str, name: &str, former: Option<&ProcessInfo>) -> ProcessInfo {
        wait_for(&format!("one {name} on {host}"), || match &self.processes(host, name)[..] {
            [one] if former.is_none_or(|former| former.pid != one.pid) => Ok(one.clone()),
            others => Err(others.to_vec()),
        })
    }

    pub(super) fn mesos(&self, call: Value) -> io::Result<Value> {
        self.machine.try_call_mesos(self.cluster.master(), &call)
    }

    /// The result of an operator call that takes no argument.
    pub(super) fn query(&self, kind: &str) -> io::Result<Value> {
        Ok(self.mesos(json!({"type": kind}))?[kind.to_lowercase()].take())
    }

    /// `None` unless the master lists it, and it is connected.
    pub(super) fn agent_id(&self, agent: &str) -> Option<Value> {
        let agents = self.query("GET_AGENTS").ok()?;
        let mut active = agents["agents"].as_array()?.iter().filter(|it| it["active"] == true);
        active.find(|it| it["agent_info"]["hostname"] == agent).map(|it| it["agent_info"]["id"].clone())
    }

    /// Launches the pod, and keeps its task between the agent and the executor until [`Self::release`].
    pub(super) fn hold_launch(&self, pod: &Value) {
        self.held_launch.hold(self, pod);
    }

    /// Lets every pod that is held in its stage go on.
    pub(super) fn release(&self) {
        self.registry_proxy.resume();
        self.release_all_but_the_pull();
    }

    pub(super) fn release_all_but_the_pull(&self) {
        self.held_launch.release(self);
        workload::release(self);
    }

    /// How long a fault lasts is part of the fault, so this is the one place that waits for a duration.
    pub(super) fn release_and_wait(&self, seconds: u64) {
        self.release();
        thread::sleep(Duration::from_secs(seconds));
    }

    pub(super) fn daemon(&self) -> &'static str {
        daemon(self.runtime)
    }
}

/// The logs are removed with the machine, so after a failure they are copied out.
impl Drop for Testbed<'_> {
    fn drop(&mut self) {
        self.registry_proxy.resume();
        if thread::panicking() {
            let kept = PathBuf::from(format!("{}-logs", self.machine.dir().display()));
            _ = fs::create_dir(&kept);
            for (number, file) in symptoms::log_files(&self.cluster.dir().join("hosts")).iter().enumerate() {
                let host = file.iter().skip_while(|step| *step != "hosts").nth(1).unwrap_or_default();
                let name = format!("{}-{number}-{}", host.display(), file.file_name().unwrap_or_default().display());
                _ = fs::copy(file, kept.join(name));
            }
            _ = fs::write(kept.join("ledger"), workload::ledger(self).join("\n"));
            eprintln!("all logs are kept in {}", kept.display());
        }
    }
}

fn daemon(runtime: Runtime) -> &'static str {
    if runtime == Runtime::Docker { "dockerd" } else { "containerd" }
}

fn role(process: &ProcessInfo) -> Option<&str> {
    let program = Path::new(process.args.first()?).file_name()?.to_str()?;
    let word = |index: usize| process.args.get(index).map(String::as_str);
    match word(1).filter(|_| program == "mesolet") {
        // Apache Mesos's programs are `mesos-master` and `mesos-agent`.
        None => Some(program.strip_prefix("mesos-").unwrap_or(program)),
        Some("local") => word(2),
        Some("executor") => process.args.iter().find_map(|arg| arg.strip_prefix("--role=")).or(Some("supervisor")),
        other => other,
    }
}

fn cgroup_of(machine: &Machine, agent: &str) -> String {
    format!("{}/{agent}", machine.cgroup_root())
}

fn path_of(machine: &Machine) -> String {
    let command = machine.command("true");
    command.get_envs().find(|(name, _)| *name == "PATH").unwrap().1.unwrap().to_str().unwrap().to_owned()
}

fn give_small_disk(cluster: &Cluster, runtime: Runtime) {
    let part = format!("{}/{}", AGENTS[0], daemon(runtime));
    let images = if runtime == Runtime::Docker { "/var/lib/docker" } else { "/var/lib/containerd" };
    let script = format!(
        "mkdir {DISK}; mount -t tmpfs -o size=256m disk {DISK}
         for folder in {images} /var/lib/kubelet /var/log/pods; do
             mkdir -p $folder; cp -a $folder {DISK}/; mount --bind {DISK}/${{folder##*/}} $folder
         done"
    );
    // The executor holds its directory open, so it must exit first, and the next must not start too early.
    let host = cluster.host(AGENTS[0]);
    let executor = || Vec::from_iter(host.processes().into_iter().filter(|it| it.has_arg("executor")));
    cluster.stop("scheduler");
    executor().iter().filter(|it| role(it) == Some("supervisor")).for_each(|it| it.signal(Signal::SIGTERM));
    wait_for("the executor to exit", || executor().is_empty());
    cluster.stop(&part);
    cluster.on(AGENTS[0], &["sh", "-ec", &script]).success();
    cluster.start(&part);
    wait_for("the runtime", || host.containers_of_other_pods(runtime, &[]));
    cluster.start("scheduler");
}

/// Lets the stage "starting" hold a container inside the runtime's call that starts it.
fn wrap_runc(machine: &Machine, cluster: &Cluster) {
    let ledger = machine.dir().join("ledger");
    let wrapper = machine.write("runc", include_str!("runc.sh").replace("@LEDGER@", ledger.to_str().unwrap()));
    let script = r#"runc=$(command -v runc); cp "$runc" /run/real-runc; chmod +x "$0"; mount --bind "$0" "$runc""#;
    cluster.on(AGENTS[0], &["sh", "-ec", script, wrapper.to_str().unwrap()]).success();
}

//! A control plane with one node: mesolet's scheduler and executor on the local Mesos, or upstream's programs.

use std::fs;
use std::path::{Path, PathBuf};

use mesolet_integration::{ControlPlane, Machine, Mesos, NODE_IP, NODE_NAME, Process, Signal, wait_for};
use nix::mount::{MsFlags, mount};
use serde_json::json;

use crate::Side;

const CONTROLLERS: &str = "--controllers=certificatesigningrequest-signing-controller,\
    root-ca-certificate-publisher-controller";
const SCHEDULERS: [&str; 2] = ["mesolet-scheduler", "system:kube-scheduler"];
const NO_LIMIT: u32 = 5000;

pub(crate) struct Stack<'m> {
    machine: &'m Machine,
    kubelet: Option<Process>,
    _scheduler: Process,
    mesos: Option<Mesos<'m>>,
    pub(crate) plane: ControlPlane<'m>,
    audit: PathBuf,
}

impl<'m> Stack<'m> {
    pub(crate) fn start(machine: &'m Machine, side: Side) -> Self {
        let audit = PathBuf::from("/var/log/audit.log");
        let plane = machine.start_control_plane_with(&[
            "--disable-admission-plugins=TaintNodesByCondition",
            &format!("--audit-policy-file={}", audit_policy(machine).display()),
            &format!("--audit-log-path={}", audit.display()),
        ]);
        plane.start_controllers(&[CONTROLLERS]);
        wait_for("the root certificate", || !plane.get("configmap/kube-root-ca.crt").is_null());
        let mesos = (side == Side::Mesolet)
            .then(|| machine.start_mesos(&["--hostname=node1", "--resources=cpus:32;mem:32768;ports:[31000-32000]"]));
        let (scheduler, kubelet) = match &mesos {
            Some(mesos) => (our_scheduler(machine, &plane, mesos.master()), None),
            None => (kube_scheduler(machine, &plane), Some(kubelet(machine, &plane))),
        };
        plane.wait_for_condition("node/node1", "Ready");
        Self { machine, kubelet, _scheduler: scheduler, mesos, plane, audit }
    }

    /// The kubelet, or the executor's three processes.
    pub(crate) fn node_processes(&self) -> Vec<i32> {
        let executors = self.machine.processes().into_iter().filter(|it| it.has_arg("executor")).map(|it| it.pid);
        self.kubelet.iter().map(Process::pid).chain(executors).collect()
    }

    /// Stops the executor, and returns whether this stack has one.
    pub(crate) fn end_executor(&self) -> bool {
        let Some(mesos) = &self.mesos else { return false };
        let supervisor = self.machine.processes().into_iter().find(|it| it.is_supervisor());
        supervisor.unwrap().signal(Signal::SIGTERM);
        wait_for("the executor to go", || {
            self.node_processes().is_empty() && mesos.query("GET_EXECUTORS")["executors"][0].is_null()
        });
        self.plane.wait_for_condition("node/node1", "Ready");
        true
    }

    /// The number of API requests that the node and the scheduler have made so far.
    pub(crate) fn requests(&self) -> usize {
        fs::read_to_string(&self.audit).unwrap().lines().count()
    }

    pub(crate) fn is_mesolet(&self) -> bool {
        self.mesos.is_some()
    }
}

/// One line for each request that a pod can cause. Heartbeats would count against whoever takes longer.
fn audit_policy(machine: &Machine) -> PathBuf {
    let heartbeats = json!([{"resources": ["nodes", "nodes/status"]}, {"group": "coordination.k8s.io"}]);
    let users = [SCHEDULERS[0], SCHEDULERS[1], &format!("system:node:{NODE_NAME}")];
    let policy = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["ResponseStarted", "ResponseComplete"],
        "rules": [{"level": "None", "resources": heartbeats}, {"level": "Metadata", "users": users}],
    });
    machine.write("audit.json", policy.to_string())
}

pub(crate) fn our_scheduler(machine: &Machine, plane: &ControlPlane, master: &str) -> Process {
    plane.apply(include_str!("../../../deploy/rbac.yaml"));
    // A file of its own, so that its pages are not shared with the scheduler's and the local Mesos's.
    let executor = machine.dir().join("bin/executor-copy");
    machine.output(machine.command("cp").arg("--force").arg(machine.binary()).arg(&executor)).success();
    let mut command = machine.mesolet(&["scheduler", "--master", master, "--leader-elect=false"]);
    command.args([
        "--run-proxy=false",
        "--install-routes=false",
        "--network-plugin=runtime",
        "--cluster-dns=10.96.0.10",
        // Executors start on demand, so that a first pod can be measured with none.
        "--executor-suicide-timeout=20m",
    ]);
    command.args(["--kube-api-qps", "--kube-api-burst", "--event-qps"].map(|flag| format!("{flag}={NO_LIMIT}")));
    command.arg("--executor-path").arg(executor).arg("--kubeconfig").arg(plane.kubeconfig_for(SCHEDULERS[0], None));
    machine.spawn(command)
}

pub(crate) fn kube_scheduler(machine: &Machine, plane: &ControlPlane) -> Process {
    let mut command = machine.command("kube-scheduler");
    command.args(["--secure-port=0", "--leader-elect=false"]);
    command.args(["--kube-api-qps", "--kube-api-burst"].map(|flag| format!("{flag}={NO_LIMIT}")));
    machine.spawn(command.arg("--kubeconfig").arg(plane.kubeconfig_for(SCHEDULERS[1], None)))
}

fn kubelet(machine: &Machine, plane: &ControlPlane) -> Process {
    // The kubelet sets these sysctls for the whole host unless they have its values, so it is shown files instead.
    for (name, value) in [("vm/overcommit_memory", "1"), ("kernel/panic", "10"), ("kernel/panic_on_oops", "1")] {
        let (file, none) = (machine.write(format!("sysctl/{name}"), value), None::<&str>);
        mount(Some(&file), &Path::new("/proc/sys").join(name), none, MsFlags::MS_BIND, none).unwrap();
    }
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "cgroupRoot": machine.cgroup_root(),
        "failSwapOn": false,
        "maxPods": 250,
        "oomScoreAdj": 0,
        "kubeAPIQPS": NO_LIMIT,
        "kubeAPIBurst": NO_LIMIT,
        "eventRecordQPS": NO_LIMIT,
        "eventBurst": NO_LIMIT,
        "clusterDNS": ["10.96.0.10"],
        "clusterDomain": "cluster.local",
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "1Mi"},
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "authentication": {"x509": {"clientCAFile": plane.ca_file()}},
    });
    let mut command = machine.command("kubelet");
    command.arg("--config").arg(machine.write("kubelet.json", config.to_string())).args(["--node-ip", NODE_IP]);
    let kubeconfig = plane.kubeconfig_for(&format!("system:node:{NODE_NAME}"), Some("system:nodes"));
    machine.spawn(command.arg("--kubeconfig").arg(kubeconfig))
}

//! One agent, a control plane that binds claims, and a scheduler with the role `mesolet`.

use std::path::PathBuf;
use std::process::Command;

use mesolet_integration::*;
use serde_json::{Value, json};

pub(crate) const NODE: &str = "node/node1";
pub(crate) const ROLE: &str = "mesolet";
const CONTROLLERS: &str = "--controllers=csrsigning,persistentvolume-binder,pvc-protection,pv-protection";

pub(crate) struct Fixture<'m> {
    pub(crate) machine: &'m Machine,
    pub(crate) plane: ControlPlane<'m>,
    pub(crate) mesos: Mesos<'m>,
    kubeconfig: PathBuf,
}

impl<'m> Fixture<'m> {
    pub(crate) fn start(machine: &'m Machine, master_flags: &[&str], agent_flags: &[&str]) -> Self {
        let agent = ["--hostname", NODE_NAME, "--resources=cpus:4;mem:4096;disk:4096"];
        let mesos = machine.start_mesos_with(master_flags, &[&agent, agent_flags].concat());
        let plane = machine.start_control_plane_with(&["--disable-admission-plugins=TaintNodesByCondition"]);
        plane.start_controllers(&[CONTROLLERS]);
        plane.apply(include_str!("../../../../deploy/rbac.yaml"));
        plane.apply(include_str!("../../../../deploy/storage-class.yaml"));
        let kubeconfig = plane.kubeconfig_for("mesolet-scheduler", None);
        Self { machine, plane, mesos, kubeconfig }
    }

    /// Each of `flags` is `--name=value`, and replaces the fixture's own of that name. `--name=` leaves that one out.
    pub(crate) fn scheduler_command(&self, flags: &[&str]) -> Command {
        let mut command = self.machine.mesolet(&["scheduler", "--master", self.mesos.master(), "--leader-elect=false"]);
        command.args(["--network-plugin=runtime", "--install-routes=false"]).arg("--kubeconfig").arg(&self.kubeconfig);
        let installed = format!("--executor-path={}", self.machine.binary().display());
        let is_replaced = |own: &&str| flags.iter().any(|flag| flag.split('=').next() == own.split('=').next());
        command.args([&installed, "--run-proxy=false", "--role=mesolet"].into_iter().filter(|own| !is_replaced(own)));
        command.args(flags.iter().filter(|flag| !flag.ends_with('=')));
        command
    }

    pub(crate) fn start_scheduler(&self, flags: &[&str]) -> Process {
        let process = self.machine.spawn(self.scheduler_command(flags));
        process.wait_for_stderr("subscribed as framework");
        process
    }

    /// `spec` is as for [`pod`].
    pub(crate) fn create_pod(&self, name: &str, mut spec: Value) {
        spec["automountServiceAccountToken"] = json!(false);
        self.plane.apply(pod(name, spec));
    }

    /// A claim of 8 MiB, and a pod of the same name that runs `sh` with it at `/data`.
    pub(crate) fn create_pod_with_claim(&self, name: &str, sh: &str) {
        let resources = json!({"requests": {"storage": "8Mi"}});
        let spec = json!({"storageClassName": "mesos", "accessModes": ["ReadWriteOnce"], "resources": resources});
        self.plane.apply(
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}),
        );
        let container = json!({"sh": sh, "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
        let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
        self.create_pod(name, json!({"containers": [container], "volumes": volumes}));
    }

    pub(crate) fn is_running(&self, name: &str) -> bool {
        self.plane.get(&format!("pod/{name}"))["status"]["phase"] == "Running"
    }

    #[track_caller]
    pub(crate) fn wait_until_running(&self, name: &str) -> Container {
        self.plane.wait_for_field(&format!("pod/{name}"), "/status/phase", "Running");
        self.machine.wait_for_container(name, "main")
    }

    /// Waits until the Node's `Ready` condition has this status and reason, and returns its message.
    #[track_caller]
    pub(crate) fn wait_for_node(&self, node: &str, status: &str, reason: &str) -> String {
        wait_for(&format!("{node} to have Ready={status}, for {reason}"), || {
            let conditions = self.plane.get(node)["status"]["conditions"].take();
            let ready = conditions.as_array().into_iter().flatten().find(|it| it["type"] == "Ready");
            let ready = ready.filter(|it| it["status"] == status && it["reason"] == reason);
            ready.map(|it| it["message"].as_str().unwrap().to_owned()).ok_or_else(|| conditions.to_string())
        })
    }

    /// The first agent, as the master lists it.
    pub(crate) fn agent(&self) -> Value {
        self.mesos.query("GET_AGENTS")["agents"][0].clone()
    }

    /// The IDs of the executors on all agents.
    pub(crate) fn executors(&self) -> Vec<Value> {
        let executors = self.mesos.query("GET_EXECUTORS")["executors"].take();
        executors.as_array().into_iter().flatten().map(|it| it["executor_info"]["executor_id"].clone()).collect()
    }

    /// The MiB of the first agent's disk that are reserved.
    pub(crate) fn reserved_disk(&self) -> f64 {
        let total = self.agent()["total_resources"].take();
        let reserved =
            total.as_array().unwrap().iter().filter(|it| it["name"] == "disk" && it["reservations"].is_array());
        reserved.map(|it| it["scalar"]["value"].as_f64().unwrap()).sum()
    }

    /// `more` has the call's other fields.
    pub(crate) fn call_for_agent(&self, kind: &str, mut more: Value) {
        more["agent_id"] = self.agent()["agent_info"]["id"].take();
        self.mesos.call(&json!({"type": kind, kind.to_lowercase(): more}));
    }

    /// Schedules a window for the first agent that begins at `start`, in seconds since 1970, or with `None` cancels it.
    pub(crate) fn schedule_maintenance(&self, start: Option<u64>) {
        let pid = self.agent()["pid"].take();
        let ip = pid.as_str().unwrap().split(['@', ':']).nth(1).unwrap();
        let window = |seconds| {
            let unavailability = json!({"start": {"nanoseconds": seconds * 1_000_000_000}});
            json!({"machine_ids": [{"hostname": NODE_NAME, "ip": ip}], "unavailability": unavailability})
        };
        let schedule = json!({"schedule": {"windows": Vec::from_iter(start.map(window))}});
        self.mesos.call(&json!({"type": "UPDATE_MAINTENANCE_SCHEDULE", "update_maintenance_schedule": schedule}));
    }
}

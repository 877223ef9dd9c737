//! The executor as a node, under the real scheduler and control plane. One cluster serves all the steps.

use std::fs;
use std::net::TcpStream;

use mesolet_contract::identity::{CertificatePurpose, CertificateRequests};
use mesolet_integration::{ControlPlane, Machine, Mesos, NODE_IP, Process, Runtime, Signal, http, pod, wait_for};
use mesolet_proto::v1::executor::{Call, call};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::{Value, json};

use super::{process, root, running, supervisor};

const CONTROLLERS: &str = "--controllers=certificatesigningrequest-signing-controller,statefulset-controller,\
    persistentvolume-binder-controller,persistentvolumeclaim-protection-controller,persistentvolume-protection-controller";

struct Fixture<'m> {
    machine: &'m Machine,
    plane: ControlPlane<'m>,
    mesos: Mesos<'m>,
    scheduler: Process,
}

#[test]
#[ignore = "make test-long"]
fn an_executor_works_as_a_kubernetes_node() {
    let machine = Machine::start(Runtime::Docker);
    let plane = machine.start_control_plane_with(&["--disable-admission-plugins=TaintNodesByCondition"]);
    plane.start_controllers(&[CONTROLLERS]);
    plane.apply(include_str!("../../../../deploy/rbac.yaml"));
    let mesos = machine.start_mesos(&["--hostname=node1", "--resources=cpus:2;mem:2048;disk:100;ports:[31000-31009]"]);
    let mut command =
        machine.mesolet(&["scheduler", "--master", mesos.master(), "--role=mesolet", "--network-plugin=runtime"]);
    command
        .args(["--leader-elect=false", "--run-proxy=false", "--install-routes=false", "--root-dir"])
        .arg(root(&machine));
    command
        .arg("--executor-path")
        .arg(machine.binary())
        .arg("--kubeconfig")
        .arg(plane.kubeconfig_for("mesolet-scheduler", None));
    let fixture = Fixture { machine: &machine, scheduler: machine.spawn(command), plane, mesos };

    machine.step("a pod runs with a port from the offer, and a finished pod keeps its logs");
    fixture.run_pods();
    machine.check("the node has only a node's rights, and its key is in no sandbox", || fixture.check_node_rights());
    machine.check("no impostor gets a node's certificate", || fixture.check_impostors_are_refused());
    machine.step("a new child manages the pods while the API server is down, and later renews its certificates");
    fixture.restart_child_without_api_server();
    machine.step("a deleted pod ends its task");
    fixture.delete_pods();
    machine.check("a claim keeps its data through restarts, and leaves no reservation", || fixture.check_claim());
}

fn spec(mut spec: Value) -> Value {
    spec["automountServiceAccountToken"] = false.into();
    spec
}

impl Fixture<'_> {
    fn task(&self, pod: &str) -> Value {
        self.mesos.tasks().into_iter().find(|task| task["name"] == format!("{pod}.default")).unwrap_or_default()
    }

    fn certificate_requests(&self) -> usize {
        self.plane.list("certificatesigningrequests").len()
    }

    fn run_pods(&self) {
        let script = "echo $MESOS_PORT_HTTP ${#MESOS_EXECUTOR_CONTAINER_UUID}; exec httpd -f -p 80";
        let mut web =
            pod("web", spec(json!({"containers": [{"sh": script, "ports": [{"name": "http", "containerPort": 80}]}]})));
        web["metadata"]["annotations"] = json!({"k8s.mesosphere.io/offer-ports": "http"});
        self.plane.apply(web);
        self.plane.apply(pod("job", spec(json!({"restartPolicy": "Never", "containers": [{"sh": "echo done"}]}))));
        self.plane.wait_for_condition("pod/web", "Ready");
        let port = self.task("web")["discovery"]["ports"]["ports"][0]["number"].as_u64().unwrap() as u16;
        wait_for("the pod's line", || self.plane.kubectl(&["logs", "web"]) == format!("{port} 36\n"));
        wait_for("the host port", || TcpStream::connect((NODE_IP, port)).is_ok());

        wait_for("the job's task to finish", || self.task("job")["state"] == "TASK_FINISHED");
        self.plane.wait_for_field("pod/job", "/status/phase", "Succeeded");
        assert_eq!(self.plane.kubectl(&["logs", "job"]), "done\n");
    }

    fn check_node_rights(&self) {
        self.plane.kubectl(&["create", "secret", "generic", "unused"]);
        let own = root(self.machine).join("executor/kubelet.kubeconfig");
        let refusal =
            self.plane.try_kubectl(&["--kubeconfig", own.to_str().unwrap(), "get", "secret/unused"]).expect_code(1);
        assert!(refusal.stderr.contains(r#"User "system:node:node1" cannot get resource "secrets""#), "{refusal}");
        let served = self
            .machine
            .output(self.machine.command("grep").arg("-rlI").arg("PRIVATE KEY").arg(self.machine.dir().join("agent")));
        assert_eq!(served.expect_code(1).stdout, "");
    }

    fn check_impostors_are_refused(&self) {
        // The agent does not authenticate executors, so the test can send a message as one.
        let (before, task) = (self.certificate_requests(), self.task("web"));
        for (node, refusal) in [("node2", "may be only system:node:node1"), ("node1", "does not hold the key")] {
            let mut params = CertificateParams::default();
            params.distinguished_name = DistinguishedName::new();
            params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
            params.distinguished_name.push(DnType::CommonName, format!("system:node:{node}"));
            let request = params.serialize_request(&KeyPair::generate().unwrap()).unwrap().pem().unwrap();
            let mut message = json!(Call::from(call::Message {
                data: CertificateRequests([(CertificatePurpose::Client, request)].into()).encode()
            }));
            ["framework_id", "executor_id"].into_iter().for_each(|id| message[id] = task[id].clone());
            let headers = [("Content-Type", "application/json")];
            let reply =
                http::request(self.mesos.agent(), "POST", "/api/v1/executor", &headers, message.to_string().as_bytes());
            assert_eq!(reply.unwrap().status, 202);
            self.scheduler.wait_for_stderr(refusal);
        }
        assert_eq!(self.certificate_requests(), before);
    }

    fn restart_child_without_api_server(&self) {
        let (machine, file) = (self.machine, root(self.machine).join("executor/identity"));
        let identity = || serde_json::from_slice::<Value>(&fs::read(&file).unwrap()).unwrap();
        let (mut first, containers) = (identity(), running(machine, "web"));
        first["content"]["renew_at"] = 1.into();
        fs::write(&file, first.to_string()).unwrap();
        self.plane.kill_api_server();
        let child = process(machine, "child", None);
        child.signal(Signal::SIGKILL);
        process(machine, "child", Some(&child));
        assert_eq!(running(machine, "web"), containers);
        // A new container would need the API server, for its service links. The old container's exit is reported even
        // so.
        machine.kill(&machine.wait_for_container("web", "main"));
        self.scheduler.wait_for_stderr("TASK_RUNNING container main is waiting");

        self.plane.start_api_server();
        self.plane.wait_for_field("pod/web", "/status/containerStatuses/0/restartCount", 1);
        wait_for("new certificates", || identity()["content"]["grant"] != first["content"]["grant"]);
        wait_for("the job's logs", || self.plane.try_kubectl(&["logs", "job"]).stdout == "done\n");
    }

    fn delete_pods(&self) {
        self.plane.kubectl(&["delete", "pod", "web", "--grace-period=1"]);
        self.plane.kubectl(&["delete", "pod", "job", "--force"]);
        wait_for("the task to be killed", || self.task("web")["state"] == "TASK_KILLED");
        wait_for("the containers to go", || self.machine.containers().is_empty());
    }

    fn check_claim(&self) {
        let reserved = || {
            let resources = self.mesos.query("GET_AGENTS")["agents"][0]["total_resources"].take();
            resources.as_array().unwrap().iter().filter(|resource| resource["reservations"][0].is_object()).count()
        };
        let claim = |name: &str, size: &str| {
            let spec = json!({"storageClassName": "mesos", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})
        };
        let main = json!({"sh": "echo run >> /data/runs; exec sleep 3600", "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
        let template = json!({"metadata": {"labels": {"app": "db"}}, "spec": pod("db", spec(json!({"containers": [main]})))["spec"]});
        self.plane.apply(include_str!("../../../../deploy/storage-class.yaml"));
        self.plane.apply(json!({
            "apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"},
            "spec": {"selector": {"matchLabels": {"app": "db"}}, "template": template, "volumeClaimTemplates": [claim("data", "60Mi")]},
        }));
        let wait_for_runs = |runs: &str| {
            wait_for("the data", || {
                let container =
                    self.machine.containers().into_iter().find(|it| it.pod == "db-0" && it.running && !it.sandbox)?;
                fs::read_to_string(format!("/proc/{}/root/data/runs", container.pid)).ok().filter(|text| text == runs)
            })
        };
        wait_for_runs("run\n");
        assert_eq!(reserved(), 1);

        self.plane.apply(claim("large", "60Mi"));
        let volumes = [json!({"name": "v", "persistentVolumeClaim": {"claimName": "large"}})];
        self.plane.apply(pod("large", spec(json!({"containers": [{}], "volumes": volumes}))));
        wait_for("the reason", || self.plane.get("pod/large")["status"].to_string().contains("60 MiB of disk"));
        self.plane.kubectl(&["delete", "pod/large", "pvc/large", "--wait=false"]);

        self.mesos.kill_agent();
        self.mesos.start_agent();
        supervisor(self.machine).signal(Signal::SIGKILL);
        wait_for_runs("run\nrun\n");

        self.plane.kubectl(&["scale", "statefulset/db", "--replicas=0"]);
        self.plane.wait_until_gone("pod/db-0");
        self.plane.kubectl(&["delete", "pvc/data-db-0", "--wait=false"]);
        wait_for("the volume to go", || self.plane.list("persistentvolumes").is_empty());
        assert_eq!(reserved(), 0);
        wait_for("the data to go", || {
            fs::read_dir(self.machine.dir().join("agent/volumes/roles/mesolet")).unwrap().next().is_none()
        });
    }
}

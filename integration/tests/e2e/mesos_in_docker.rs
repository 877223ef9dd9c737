//! The Compose stack in `integration/mesos-in-docker`, on the Docker of a machine with no route out. With `MESOS_IMAGE`
//! set, that image of the host's Docker takes the Mesos roles.

use std::env;
use std::path::Path;
use std::process::Command;

use mesolet_integration::{IMAGE, Machine, Output, Runtime, http, wait_for};
use serde_json::{Value, json};

const NET: &str = "10.202.0";

struct Stack<'m> {
    machine: &'m Machine,
    mesos_image: Option<&'m str>,
}

impl Stack<'_> {
    #[track_caller]
    fn run(&self, args: &[&str]) -> Output {
        let mut command = self.machine.command(Path::new(env!("CARGO_MANIFEST_DIR")).join("mesos-in-docker/stack"));
        command.env("STACK_DIR", self.machine.dir().join("stack"));
        self.machine.output(command.envs(self.mesos_image.map(|image| ("MESOS_IMAGE", image))).args(args))
    }

    #[track_caller]
    fn kubectl(&self, args: &[&str]) -> Output {
        self.machine.output(self.machine.command("kubectl").arg("--kubeconfig=stack/kubeconfig").args(args))
    }

    /// Scales a Deployment, and waits until it is ready. Returns each pod's name, node and container ID.
    #[track_caller]
    fn serve(&self, replicas: usize) -> Vec<[String; 3]> {
        let labels = json!({"app": "web"});
        let spec = json!({
            "topologySpreadConstraints": [{
                "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule",
                "labelSelector": {"matchLabels": labels},
            }],
            "containers": [{
                "name": "web", "image": IMAGE, "command": ["sh", "-c", "hostname >/tmp/name; httpd -f -h /tmp"],
                "readinessProbe": {"httpGet": {"path": "/name", "port": 80}, "periodSeconds": 2},
            }],
        });
        let objects = json!({"apiVersion": "v1", "kind": "List", "items": [
            {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": {
                "replicas": replicas, "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": spec},
            }},
            {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": {
                "selector": labels, "ports": [{"port": 80}],
            }},
        ]});
        self.machine.write("web.json", objects.to_string());
        self.kubectl(&["apply", "--validate=false", "--filename=web.json"]).success();
        self.kubectl(&["rollout", "status", "deployment/web"]).success();
        let pods: Value = serde_json::from_str(&self.kubectl(&["get", "pods", "-o=json"]).success().stdout).unwrap();
        let fields = ["/metadata/name", "/spec/nodeName", "/status/containerStatuses/0/containerID"];
        let brief = |pod: &Value| fields.map(|field| pod.pointer(field).unwrap().as_str().unwrap().to_owned());
        let pods = Vec::from_iter(pods["items"].as_array().unwrap().iter().map(brief));
        assert_eq!(pods.len(), replicas);
        pods
    }
}

impl Drop for Stack<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.kubectl(&["describe", "--request-timeout=10s", "pods"]));
            eprintln!("{}", self.run(&["compose", "logs", "--no-color", "--tail=15"]));
            for runtime in ["runtime-1", "runtime-2"] {
                let script = "tail -n 30 /var/lib/mesos/slaves/*/frameworks/*/executors/*/runs/latest/stderr";
                eprintln!("{}", self.run(&["compose", "exec", "-T", runtime, "sh", "-c", script]));
            }
        }
    }
}

/// The number of the one scheduler that leads.
fn leading_scheduler() -> usize {
    let leads = |number: &usize| {
        let metrics = http::get(&format!("{NET}.4{number}:10251"), "/metrics");
        metrics.is_ok_and(|reply| reply.text().lines().any(|line| line.ends_with("_leader 1")))
    };
    wait_for("one scheduler to lead", || match Vec::from_iter((1..=2).filter(leads))[..] {
        [number] => Some(number),
        _ => None,
    })
}

/// Returns the number of the master that leads, once it lists so many running tasks. The others only redirect.
fn master_with_tasks(count: usize) -> usize {
    let running = |number: &usize| {
        let reply = http::post_json(&format!("{NET}.1{number}:5050"), "/api/v1", &json!({"type": "GET_TASKS"}));
        let tasks = reply.and_then(http::Reply::ok).ok()?.json()["get_tasks"]["tasks"].take();
        Some(tasks.as_array()?.iter().filter(|task| task["state"] == "TASK_RUNNING").count())
    };
    wait_for(&format!("a master with {count} running tasks"), || (1..=3).find(|it| running(it) == Some(count)))
}

#[test]
#[ignore = "make test-mesos-in-docker"]
fn the_stack_serves_pods_through_failovers() {
    let mesos_image = env::var("MESOS_IMAGE").ok().filter(|image| !image.is_empty());
    let archive = tempfile::NamedTempFile::new_in("/tmp").unwrap();
    if let Some(image) = &mesos_image {
        let saved = Command::new("docker").args(["save", image]).stdout(archive.reopen().unwrap()).status().unwrap();
        assert!(saved.success(), "pull {image} first");
    }
    let machine = &Machine::start(Runtime::Docker);
    let docker = |args: &[&str]| machine.output(machine.command("docker").args(args)).success().stdout;
    if mesos_image.is_some() {
        docker(&["load", "--input", archive.path().to_str().unwrap()]);
    }
    let stack = Stack { machine, mesos_image: mesos_image.as_deref() };
    stack.run(&["up", machine.binary().to_str().unwrap()]).success();
    stack.run(&["load", IMAGE]).success();

    machine.step("a pod runs on each agent");
    let first = stack.serve(2);
    assert_ne!(first[0][1], first[1][1]);
    for [name, node, container] in &first {
        let runtime = node.replace("agent", "runtime");
        let listed = stack.run(&["compose", "exec", "-T", &runtime, "docker", "ps", "--no-trunc"]).success().stdout;
        assert!(listed.contains(container.strip_prefix("docker://").unwrap()), "{name}: {listed}");
    }
    let master = master_with_tasks(2);

    machine.check("a pod reaches the other agent's pod through a Service", || {
        // This needs the kubelet's server, a token's volume, DNS, kube-proxy and the route between the agents.
        let script = "test -s /var/run/secrets/kubernetes.io/serviceaccount/token && \
            timeout 5 wget -qO- http://web.default.svc.cluster.local/name";
        wait_for("an answer from the pod on the other agent", || {
            let output = stack.kubectl(&["exec", &first[0][0], "--", "sh", "-c", script]);
            if output.stdout.trim() == first[1][0] { Ok(()) } else { Err(output) }
        });
    });

    machine.step("the pods outlive a failover");
    let leader = leading_scheduler();
    stack.run(&["compose", "kill", &format!("scheduler-{leader}")]).success();
    let mut later = stack.serve(3);
    assert_ne!(leading_scheduler(), leader);
    assert_eq!(master_with_tasks(3), master);
    if mesos_image.is_some() {
        machine.step("the pods outlive the leading master");
        stack.run(&["compose", "kill", &format!("master-{master}")]).success();
        later = stack.serve(4);
        assert_ne!(master_with_tasks(4), master);
    }
    assert!(first.iter().all(|pod| later.contains(pod)), "{first:?} became {later:?}");

    machine.step("down leaves nothing");
    stack.run(&["down"]).success();
    assert_eq!(docker(&["ps", "--all", "--quiet"]), "");
    assert_eq!(docker(&["volume", "ls", "--quiet"]), "");
    assert_eq!(docker(&["network", "ls", "--quiet", "--filter=type=custom"]), "");
    machine.assert_clean();
}

//! What only Apache Mesos can show. `make test-real-mesos` runs these, and other modules' tests on it too.

mod acls;
mod load;
mod neighbours;
mod principals;

use std::cell::RefCell;
use std::fs;

use mesolet_integration::*;
use serde_json::{Value, json};

const AGENT: &str = "10.200.0.1:5051";

fn start(machine: &Machine, part: &str, address: &str, flags: &[&str]) -> Process {
    let real = machine.real_mesos();
    let mut command = machine.command(real.program());
    command.args(["local", part, "--listen", address, "--dir", &address.replace(':', "-")]).args(flags);
    let inherited = json!({"MESOLET_CGROUP_ROOT": machine.cgroup_root()});
    let process = machine.spawn(command.arg(format!("--executor-environment-variables={inherited}")));
    process.wait_until("an answer", || real.request(address, "/health", None).is_ok());
    process
}

/// Three masters, of which two must be alive.
struct Masters<'m> {
    machine: &'m Machine,
    all: RefCell<Vec<(String, Process)>>,
}

impl<'m> Masters<'m> {
    fn start(machine: &'m Machine) -> Self {
        let masters = Self { machine, all: RefCell::default() };
        [5050, 5060, 5070].into_iter().for_each(|port| masters.add(format!("{NODE_IP}:{port}")));
        masters
    }

    fn add(&self, address: String) {
        // A new leader's request to the other replica can be lost as their link is renewed, and is not repeated. The
        // default timeout, a minute, would leave time for only one more election.
        let process = start(self.machine, "master", &address, &["--quorum=2", "--registry-fetch-timeout=5secs"]);
        self.all.borrow_mut().push((address, process));
    }

    /// A master aborts when its log does not answer in time, and relies on a supervisor to start it again.
    fn supervise(&self) {
        let ended = Vec::from_iter(self.all.borrow_mut().extract_if(.., |(_, process)| !process.is_running()));
        for (address, process) in ended {
            assert!(process.stderr().contains("Recovery failed"), "{}", process.stderr());
            println!("the master at {address} could not recover its registry, and is started again");
            self.add(address);
        }
    }

    /// The leader's place in `all`, and its answer. The others redirect.
    fn query(&self, kind: &str) -> (usize, Value) {
        let (real, call) = (self.machine.real_mesos(), json!({"type": kind}));
        let (place, body) = wait_for("a leading master", || {
            self.supervise();
            let all = self.all.borrow();
            let mut all = all.iter().enumerate();
            all.find_map(|(place, (address, _))| Some((place, real.request(address, "/api/v1", Some(&call)).ok()?)))
        });
        (place, serde_json::from_str::<Value>(&body).unwrap()[kind.to_lowercase()].take())
    }

    /// Returns its address.
    fn kill_leader(&self) -> String {
        // A master whose replica of the log has not caught up cannot vote.
        for (address, _) in self.all.borrow().iter() {
            wait_for("a replica to recover", || {
                let metrics = self.machine.real_mesos().request(address, "/metrics/snapshot", None);
                metrics.is_ok_and(|text| text.contains(r#""registrar/log/recovered":1"#))
            });
        }
        let leader = self.query("GET_TASKS").0;
        self.all.borrow_mut().remove(leader).0
    }

    #[track_caller]
    fn wait_for_running(&self, pods: &[&str]) {
        wait_for(&format!("the tasks to be those of {pods:?}"), || {
            let tasks = self.query("GET_TASKS").1;
            let describe = |task: &Value| format!("{} {}", task["name"], task["state"]);
            let mut found = Vec::from_iter(tasks["tasks"].as_array().into_iter().flatten().map(describe));
            found.sort();
            let wanted = pods.iter().map(|pod| format!(r#""{pod}.default" "TASK_RUNNING""#));
            if wanted.eq(found.iter().cloned()) { Ok(()) } else { Err(found) }
        });
    }
}

fn pods_outlive_an_agent_restart_and_two_master_failovers(machine: &Machine) {
    let masters = Masters::start(machine);
    let start_agent = || start(machine, "agent", AGENT, &["--resources=cpus:4;mem:2048"]);
    let agent = start_agent();
    let plane = machine.start_control_plane_with(&["--disable-admission-plugins=TaintNodesByCondition"]);
    plane.start_controllers(&["--controllers=csrsigning"]);
    plane.apply(include_str!("../../../../deploy/rbac.yaml"));
    let mut scheduler = machine.mesolet(&["scheduler", "--master", machine.real_mesos().url(), "--run-proxy=false"]);
    scheduler.args(["--leader-elect=false", "--network-plugin=runtime", "--install-routes=false"]);
    scheduler.arg("--executor-path").arg(machine.binary());
    let scheduler = machine.spawn(scheduler.arg("--kubeconfig").arg(plane.kubeconfig_for("mesolet-scheduler", None)));

    // The Secret is a mount that the executor makes, and that `filesystem/linux` would keep from the runtime.
    plane.apply("{apiVersion: v1, kind: Secret, metadata: {name: key}, stringData: {word: sesame}}");
    let add = |name: &str| {
        let sh = "grep -q sesame /key/word || exit 1; until [ -e /end ]; do sleep 0.2; done; exit 9";
        let container = json!({"sh": sh, "volumeMounts": [{"name": "key", "mountPath": "/key"}]});
        let volumes = json!([{"name": "key", "secret": {"secretName": "key"}}]);
        plane.apply(pod(name, json!({
            "restartPolicy": "Never", "automountServiceAccountToken": false, "containers": [container], "volumes": volumes,
        })));
    };
    let running = |name: &str| {
        plane.wait_for_field(&format!("pod/{name}"), "/status/phase", "Running");
        machine.wait_for_container(name, "main")
    };
    let end = |container: &Container| fs::write(format!("/proc/{}/root/end", container.pid), "").unwrap();
    let failed = |name: &str| {
        plane.wait_for_field(&format!("pod/{name}"), "/status/containerStatuses/0/state/terminated/exitCode", 9);
    };
    ["a", "b", "c", "steady"].into_iter().for_each(add);
    let [a, b, _, steady] = ["a", "b", "c", "steady"].map(running);
    masters.wait_for_running(&["a", "b", "c", "steady"]);
    let executors = masters.query("GET_EXECUTORS").1["executors"].take();

    machine.step("the agent restarts");
    // During each outage one pod ends, and another is asked for.
    drop(agent);
    end(&a);
    add("d");
    let _agent = start_agent();
    failed("a");
    masters.wait_for_running(&["b", "c", "d", "steady"]);

    machine.step("the first master fails over");
    let first = masters.kill_leader();
    end(&b);
    add("e");
    failed("b");
    masters.wait_for_running(&["c", "d", "e", "steady"]);

    machine.step("the second master fails over");
    masters.add(first);
    masters.kill_leader();
    plane.kubectl(&["delete", "pod/c", "--grace-period=1", "--wait=false"]);
    add("f");
    masters.wait_for_running(&["d", "e", "f", "steady"]);
    plane.wait_until_gone("pod/c");

    machine.step("the steady pod and the executor never restarted");
    assert_eq!(running("steady"), steady);
    assert_eq!(masters.query("GET_EXECUTORS").1["executors"], executors);
    assert_eq!(plane.kubectl(&["exec", "steady", "--", "cat", "/key/word"]), "sesame");
    assert!(scheduler.is_running());
    plane.kubectl(&["delete", "pods", "--all", "--grace-period=1"]);
    masters.wait_for_running(&[]);
    wait_for("the containers to go", || machine.containers().is_empty());
}

/// On cgroup v2, Mesos would end the executor for the kill, or fail to recover, if pods were inside its cgroups.
fn a_pod_outlives_an_out_of_memory_kill_and_an_agent_restart(machine: &Machine) {
    machine.real_mesos();
    let mesos = machine.start_mesos(&["--resources=cpus:2;mem:1024", "--executor-reregistration-timeout=15secs"]);
    let spec = json!({"restartPolicy": "Never", "containers": [
        {"name": "greedy", "sh": "exec tail /dev/zero", "resources": {"limits": {"memory": "24Mi"}}},
        {"sh": "until [ -e /end ]; do sleep 1; done; echo whole"},
    ]});
    let binary = machine.binary();
    let flags = ["--master", mesos.master(), "--executor-path", binary.to_str().unwrap(), "--pending-timeout=0"];
    let run = machine.spawn_run(&pod("mixed", spec).to_string(), &flags);
    run.wait_for_stderr("exited with code 137 (OOMKilled)");
    let container = machine.wait_for_container("mixed", "main");

    let agent = || mesos.query("GET_AGENTS")["agents"][0].take();
    let id = agent()["agent_info"]["id"].take();
    mesos.kill_agent();
    mesos.start_agent();
    let back = wait_for("the agent to rejoin", || Some(agent()).filter(|it| it["reregistered_time"].is_object()));
    assert_eq!((&back["agent_info"]["id"], &mesos.tasks()[0]["state"]), (&id, &json!("TASK_RUNNING")));
    assert_eq!(machine.wait_for_container("mixed", "main"), container);

    fs::write(format!("/proc/{}/root/end", container.pid), "").unwrap();
    assert!(run.wait().expect_code(137).stdout.contains("[main] whole"));
    machine.assert_clean();
    assert_eq!(agent()["active"], true);
}

on_both_runtimes!(
    #[ignore = "make test-real-mesos"]
    pods_outlive_an_agent_restart_and_two_master_failovers,
    #[ignore = "make test-real-mesos"]
    a_pod_outlives_an_out_of_memory_kill_and_an_agent_restart
);

#[test]
#[ignore = "make test-real-mesos"]
fn a_master_that_refuses_mesolet_is_explained() {
    let machine = &Machine::without_runtime();
    let real = machine.real_mesos_with(Profile::Secure);
    let manifest = machine.write("pod.json", pod("p", json!({"containers": [{}]})).to_string());
    let run = |master: &str| {
        let mut command = machine.mesolet(&["run", "--executor-path=/unused", "--master", master]);
        command.arg(&manifest);
        command
    };
    let _master = start(machine, "master", "127.0.0.1:5050", &[]);
    real.call("127.0.0.1:5050", &json!({"type": "GET_TASKS"}));
    machine.check("a wrong secret is explained", || {
        let wrong = machine.write("wrong", "wrong");
        let stderr = machine.output(run(real.url()).arg("--secret-file").arg(wrong)).expect_code(125).stderr;
        assert!(stderr.contains("give a principal and secret"), "{stderr}");
    });

    machine.check("Mesos's default ciphers are explained", || {
        let mut stock = machine.command(real.program());
        stock.args(["local", "master", "--listen=127.0.0.1:5060", "--dir=stock"]).env("STOCK_CIPHERS", "true");
        let stock = machine.spawn(stock);
        stock.wait_until("an open port", || std::net::TcpStream::connect("127.0.0.1:5060").is_ok());
        machine.spawn(run("https://127.0.0.1:5060")).wait_for_stderr("LIBPROCESS_SSL_CIPHERS");
    });
}

#[test]
#[ignore = "make test-real-mesos"]
fn the_mesos_conformance_cases_pass() {
    let machine = &Machine::without_runtime();
    let installation = machine.open_real_mesos().installation();
    let mesos = machine.start_mesos(&["--resources=cpus:2;mem:2048;disk:1000;ports:[31000-32000]"]);
    let mut pytest = crate::conformance::python(machine, "mesos-conformance");
    pytest.args(["-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", "--master=127.0.0.1:5050"]);
    pytest.arg(format!("--mesos={}", installation.display()));
    // A case asks for a restart by making a file, which goes when it is done.
    let request = |part: &str| machine.dir().join(format!("restart-{part}"));
    for part in ["master", "agent"] {
        let file = request(part).display().to_string();
        pytest.arg(format!("--restart-{part}=touch {file}; while [ -e {file} ]; do sleep 0.1; done"));
    }
    let mut pytest = pytest.spawn().expect("run `make setup`");
    let pause = |milliseconds| std::thread::sleep(std::time::Duration::from_millis(milliseconds));
    while pytest.try_wait().unwrap().is_none() {
        for part in ["master", "agent"].into_iter().filter(|part| request(part).exists()) {
            // The cases assume that what they sent before has arrived, and that the part is away for a second.
            pause(1000);
            if part == "master" {
                mesos.kill_master()
            } else {
                mesos.kill_agent()
            }
            pause(1000);
            if part == "master" {
                mesos.start_master()
            } else {
                mesos.start_agent()
            }
            fs::remove_file(request(part)).unwrap();
        }
        pause(100);
    }
    assert!(pytest.wait().unwrap().success(), "cases failed; see above");
}

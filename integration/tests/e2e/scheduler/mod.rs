//! `mesolet scheduler --pods`: following a directory, through the scheduler's own restarts and Mesos's faults.

mod cluster;
mod host_ports;
mod network_records;
mod recovery;
mod secrets;
mod static_pods;
mod sweeps;
mod upgrade;

use std::fs;

use mesolet_integration::*;
use serde_json::{Value, json};

const LISTEN: &str = "127.0.0.1:10251";

struct Scheduler<'m> {
    machine: &'m Machine,
    process: Process,
}

fn command(machine: &Machine, master: &str, flags: &[&str]) -> std::process::Command {
    fs::create_dir_all(machine.dir().join("pods")).unwrap();
    let mut command = machine.mesolet(&["scheduler", "--master", master, "--pods", "pods", "--state-dir", "state"]);
    command.arg("--executor-path").arg(machine.binary()).args(flags);
    command
}

impl<'m> Scheduler<'m> {
    fn start(machine: &'m Machine, mesos: &Mesos, flags: &[&str]) -> Self {
        let process = machine.spawn(&mut command(machine, mesos.master(), flags));
        process.wait_until("a subscription", || http::get(LISTEN, "/readyz").is_ok_and(|reply| reply.status == 200));
        Self { machine, process }
    }

    fn add(&self, name: &str, spec: Value) {
        self.machine.write(format!("pods/{name}.yaml"), pod(name, spec).to_string());
    }

    fn remove(&self, name: &str) {
        fs::remove_file(self.machine.dir().join(format!("pods/{name}.yaml"))).unwrap();
    }

    fn state(&self) -> Value {
        http::get(LISTEN, "/api/v1/state").unwrap().json()
    }

    /// The pod's entry in the state, with its task's entry in place of the task ID.
    fn pod(&self, name: &str) -> Value {
        let state = self.state();
        let find =
            |list: &str, key: &str, value: &Value| state[list].as_array()?.iter().find(|it| it[key] == *value).cloned();
        let Some(mut pod) = find("pods", "name", &json!(name)) else { return Value::Null };
        pod["task"] = find("tasks", "id", &pod["task"]).into();
        pod
    }

    #[track_caller]
    fn wait_for(&self, name: &str, pointer: &str, expected: impl Into<Value>) -> Value {
        let expected = expected.into();
        wait_for(&format!("{pointer} of {name} to be {expected}"), || match self.pod(name) {
            pod if pod.pointer(pointer) == Some(&expected) => Ok(pod),
            pod => Err(pod.to_string()),
        })
    }

    #[track_caller]
    fn wait_until_running(&self, name: &str) -> Value {
        self.wait_for(name, "/task/state", "TASK_RUNNING")
    }

    #[track_caller]
    fn wait_until_replaced(&self, name: &str, old: &Value) -> Value {
        wait_for("a new run", || {
            Some(self.pod(name)).filter(|pod| pod["task"]["state"] == "TASK_RUNNING" && pod["uid"] != old["uid"])
        })
    }
}

fn sleeper() -> Value {
    json!({"containers": [{}]})
}

fn once(sh: &str) -> Value {
    json!({"restartPolicy": "Never", "containers": [{"sh": sh}]})
}

/// The states of all the tasks that a pod has had, live ones first.
fn states(mesos: &Mesos, name: &str) -> Vec<String> {
    let tasks = mesos.tasks().into_iter().filter(|task| task["name"] == format!("{name}.default"));
    tasks.map(|task| task["state"].as_str().unwrap().to_owned()).collect()
}

fn executors(mesos: &Mesos) -> Vec<Value> {
    mesos.query("GET_EXECUTORS")["executors"].as_array().cloned().unwrap_or_default()
}

on_both_runtimes!(edits_change_a_pod_in_place_or_replace_it);

fn edits_change_a_pod_in_place_or_replace_it(machine: &Machine) {
    let mesos = machine.start_mesos(&[]);
    let scheduler = Scheduler::start(machine, &mesos, &[]);
    let write = |word: &str, version: &str| {
        let container = json!({
            "env": [{"name": "VERSION", "value": version}],
            "ports": [{"containerPort": 80, "hostPort": 31000}],
            "volumeMounts": [{"name": "words", "mountPath": "/words"}],
        });
        let web = pod(
            "web",
            json!({"containers": [container], "volumes": [{"name": "words", "configMap": {"name": "words"}}]}),
        );
        let words =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "words"}, "data": {"word": word}});
        machine.write("pods/web.yaml", format!("{web}\n---\n{words}"));
    };
    write("first", "1");
    let (first, container) = (scheduler.wait_until_running("web"), machine.wait_for_container("web", "main"));

    machine.step("a changed ConfigMap is applied in place, though a message is lost");
    mesos.drop_calls_if_local("MESSAGE", 1);
    write("second", "1");
    wait_for("the new word", || machine.exec(&container, "cat /words/word").stdout == "second");
    assert_eq!(scheduler.wait_for("web", "/task/updating", false)["task"]["id"], first["task"]["id"]);

    machine.step("a changed variable replaces the pod");
    write("second", "2");
    let second = scheduler.wait_until_replaced("web", &first);
    assert_eq!(states(&mesos, "web"), ["TASK_RUNNING", "TASK_KILLED"]);
    assert_eq!(second["task"]["executor"], first["task"]["executor"]);
    assert_eq!(machine.exec(&machine.wait_for_container("web", "main"), "echo $VERSION").stdout, "2\n");

    machine.step("a removed manifest ends the pod");
    scheduler.remove("web");
    wait_for("the task to end", || states(&mesos, "web") == ["TASK_KILLED"; 2]);
    assert!(machine.containers().iter().all(|container| !container.running));
}

#[test]
fn a_pod_that_fits_nowhere_blocks_nothing() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&["--resources", "cpus:2;cpus(mesolet):0.5;mem:1000", "--attributes", "rack:a"]);
    let scheduler = Scheduler::start(&machine, &mesos, &["--role", "mesolet"]);
    scheduler.add("huge", json!({"containers": [{"resources": {"requests": {"cpu": "64"}}}]}));
    let huge = scheduler.wait_for("huge", "/pending/message", "needs 64 cpus; the largest agent has 2.5");
    machine.check("the pending pod has its cause", || {
        assert_eq!(huge["pending"]["causes"], json!({"too few cpus": 1}));
    });

    machine.step("another framework gets the unreserved resources");
    let mut whole = once("true");
    whole["containers"][0]["resources"] = json!({"requests": {"cpu": "1900m", "memory": "872Mi"}});
    let binary = machine.binary();
    let flags = ["--master", mesos.master(), "--executor-path", binary.to_str().unwrap()];
    machine.run_with(&pod("whole", whole).to_string(), &flags).success();

    machine.step("a smaller pod runs on the reserved resources, and no offer is held");
    scheduler.add("small", json!({"nodeSelector": {"k8s.mesosphere.io/attribute-rack": "a"}, "containers": [{}]}));
    scheduler.wait_until_running("small");
    let resources = mesos.tasks()[0]["resources"].take();
    let cpus = resources.as_array().unwrap().iter().find(|resource| resource["name"] == "cpus").unwrap();
    assert_eq!((&cpus["scalar"]["value"], &cpus["reservations"][0]["role"]), (&json!(0.01), &json!("mesolet")));
    wait_for("no offer to be held", || {
        mesos.query("GET_FRAMEWORKS")["frameworks"][0]["offers"].as_array().is_none_or(Vec::is_empty)
    });
}

#[test]
fn an_idle_executor_exits_and_the_next_pod_starts_a_new_one() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&[]);
    let scheduler = Scheduler::start(&machine, &mesos, &["--executor-suicide-timeout", "1s"]);
    scheduler.add("first", sleeper());
    let first = scheduler.wait_until_running("first");
    scheduler.remove("first");
    wait_for("the executor to exit", || executors(&mesos).is_empty());
    machine.assert_clean();
    scheduler.add("second", sleeper());
    assert_ne!(scheduler.wait_until_running("second")["task"]["executor"], first["task"]["executor"]);
}

#[test]
fn a_bad_start_names_its_cause() {
    let machine = Machine::without_runtime();
    let refusal = |flags: &[&str]| machine.output(&mut command(&machine, "127.0.0.1:1", flags)).expect_code(1).stderr;
    machine.check("a misspelt setting gets a suggestion", || {
        machine.write("settings.yaml", "kubelet:\n  max-pod: 3\n");
        let bad_setting = machine.output(&mut command(&machine, "127.0.0.1:1", &["--settings", "settings.yaml"]));
        assert!(bad_setting.expect_code(2).stderr.contains("did you mean max-pods?"));
    });
    machine.check("a missing directory of static pods is named", || {
        assert!(refusal(&["--static-pods", "absent"]).contains("--static-pods absent: No such file"));
    });

    machine.check("a scheduler with no master is healthy but not ready, and locks its directory", || {
        let waiting = machine.spawn(&mut command(&machine, "127.0.0.1:1", &[]));
        waiting.wait_for_stderr("cannot reach Mesos at http://127.0.0.1:1");
        let status = |path| http::get(LISTEN, path).unwrap().status;
        assert_eq!((status("/healthz"), status("/readyz")), (200, 503));
        assert!(
            refusal(&["--leader-elect=false", "--listen=127.0.0.1:0"])
                .contains(&format!("state is in use by process {}", waiting.pid()))
        );
        waiting.signal(Signal::SIGTERM);
        waiting.wait().success();
    });

    machine.check("a damaged journal is named", || {
        machine.write("state/journal.json", "{\"version\":1,");
        assert!(refusal(&[]).contains("journal.json: it is damaged"));
    });
}

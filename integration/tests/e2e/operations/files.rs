//! A leader, a standby and `teardown`, with manifests in a directory and no API server.

use mesolet_integration::{Machine, PRINCIPAL, Runtime, Signal, pod, wait_for};
use serde_json::{Value, json};

use super::Scheduler;

#[test]
fn failover_and_teardown_work_with_no_api_server() {
    let machine = &Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&["--resources=cpus:2;mem:1024;disk:100"]);
    machine.write("pods/web.yaml", pod("web", json!({"containers": [{}]})).to_string());
    let huge = json!({"containers": [{"resources": {"requests": {"cpu": "64"}}}]});
    machine.write("pods/huge.yaml", pod("huge", huge).to_string());
    machine.write(
        "settings.yaml",
        format!(
            "mesos_master: {}\npods: pods\nstate-dir: state\nexecutor-path: {}\n",
            mesos.master(),
            machine.binary().display()
        ),
    );
    let leader = Scheduler::start(machine, 10251, &["--settings=settings.yaml"]);
    let container = machine.wait_for_container("web", "main");
    let standby = Scheduler::start(machine, 10252, &["--settings=settings.yaml", "--profiling"]);
    standby.process.wait_for_stderr("standing by");
    wait_for("the task to run", || leader.get("/api/v1/tasks").json()[0]["state"] == "TASK_RUNNING");
    let agent = leader.get("/api/v1/agents").json()[0].take();

    machine.check("a standby is healthy, but not ready", || {
        assert_eq!(["/healthz", "/readyz", "/api/v1/tasks"].map(|path| standby.get(path).status), [200, 503, 503]);
    });
    machine.check("the metrics count the leader, its tasks and its pending pods", || {
        assert_eq!([&leader, &standby].map(|it| it.metric("leader")), [1.0, 0.0]);
        for name in ["launches_total", "pending_pods", "executors", "tasks{state=\"TASK_RUNNING\"}"] {
            assert_eq!(leader.metric(name), 1.0, "{name}");
        }
    });
    machine.check("the leader's port shows pending pods, agents, offers and settings", || {
        wait_for("the reason", || leader.get("/api/v1/pending").text().contains("64"));
        assert!(agent["total"].as_str().unwrap().contains("mem:1024") && agent["tasks"] == 1, "{agent}");
        assert!(leader.get("/api/v1/offers").json().is_array());
        assert_eq!(leader.get("/configz").json()["master"], mesos.master());
    });
    machine.check("a profile is served only with --profiling", || {
        assert_eq!([&leader, &standby].map(|it| it.get("/debug/pprof/profile?seconds=1").status), [404, 200]);
    });

    machine.step("the standby takes over the running task");
    leader.process.signal(Signal::SIGKILL);
    standby.wait_until_ready();
    wait_for("the task to be taken over", || standby.get("/api/v1/tasks").json()[0]["state"] == "TASK_RUNNING");
    assert_eq!((machine.wait_for_container("web", "main"), standby.metric("launches_total")), (container, 0.0));

    machine.step("the framework and another one reserve disk");
    let framework = standby.get("/api/v1/state").json()["framework"].take();
    let disk = |owner: &Value| {
        let labels = json!({"labels": [{"key": "k8s.mesosphere.io/framework-id", "value": owner}]});
        let reservations = json!([{"type": "DYNAMIC", "role": "mesolet", "principal": PRINCIPAL, "labels": labels}]);
        json!({"name": "disk", "type": "SCALAR", "scalar": {"value": 10}, "reservations": reservations})
    };
    let (agent_id, mut volume) = (json!({"value": agent["id"]}), disk(&framework));
    let resources = [disk(&framework), disk(&json!("another"))];
    mesos.call_as_mesolet(
        &json!({"type": "RESERVE_RESOURCES", "reserve_resources": {"agent_id": agent_id, "resources": resources}}),
    );
    volume["disk"] = json!({"persistence": {"id": "data", "principal": PRINCIPAL}, "volume": {"mode": "RW", "container_path": "data"}});
    mesos.call_as_mesolet(
        &json!({"type": "CREATE_VOLUMES", "create_volumes": {"agent_id": agent_id, "volumes": [volume]}}),
    );

    machine.check("teardown without --yes only lists what it would destroy", || {
        // A real master asks for a secret, which goes only to a master that is named.
        let master = mesos.real().map(|_| format!("--master={}", mesos.master()));
        let unconfirmed =
            machine.output(machine.mesolet(&["teardown", "--scheduler", &standby.address]).args(master)).expect_code(1);
        assert!(unconfirmed.stderr.contains("--yes"), "{unconfirmed}");
        assert!(
            ["pods: 1\n    web", "disk(mesolet)[data]:10\n"].iter().all(|line| unconfirmed.stdout.contains(line)),
            "{unconfirmed}"
        );
        assert_eq!(standby.get("/readyz").status, 200);
    });

    machine.step("teardown destroys this framework's tasks and reservations, and no others");
    let teardown =
        || machine.output(machine.mesolet(&["teardown", "--yes", "--state-dir=state", "--master", mesos.master()]));
    teardown().success();
    assert!(standby.process.wait().expect_code(1).stderr.contains("has been removed"));
    let left = mesos.query("GET_AGENTS")["agents"][0]["total_resources"].to_string();
    assert!(left.contains("another") && !left.contains(framework.as_str().unwrap()), "{left}");
    assert!(teardown().success().stdout.starts_with("Nothing is left"));
    // The profiler's library keeps one temporary file for the life of the process, and never removes it.
    wait_for("nothing else to be left", || matches!(&*machine.leaks(), [only] if only.starts_with("file")));
}

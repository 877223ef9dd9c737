//! `why` and `status` with no API server, and so with no events.

use std::fs;

use mesolet_integration::{Machine, Runtime, pod, wait_for};
use serde_json::{Value, json};

use super::{Operator, start_scheduler, unhealthy_pods};

#[test]
fn why_and_status_work_from_task_statuses_alone() {
    let machine = &Machine::start(Runtime::Docker);
    let (mesos, registry) =
        (machine.start_mesos(&["--resources=cpus:4;mem:2048", "--hostname=node1"]), machine.start_registry());
    let _scheduler = start_scheduler(machine, mesos.master(), &[]);
    let operator = Operator { machine, kubeconfig: None };
    let image = format!("{}/absent:1", registry.address());
    let imageless = ("imageless", json!({"containers": [{"image": image}]}));
    for (name, spec) in unhealthy_pods().into_iter().chain([imageless]) {
        machine.write(format!("pods/{name}.yaml"), pod(name, spec).to_string());
    }
    operator.check_why("imageless", "image-missing", &image, "imagePullSecrets");
    operator.check_why("unready", "probe-failing", "has not passed its readiness probe", "readinessProbe");
    operator.check_why("unlive", "probe-failing", "most likely by its liveness probe", "livenessProbe");
    operator.check_why("greedy", "out-of-memory", "32Mi", "resources.limits.memory");
    machine.check("why gives the path of a crashing pod's logs", || {
        let text = operator.why("crashing", "crash-loop", "code 3", "on node1");
        let pattern = text.split_whitespace().find(|word| word.starts_with("/var/log/pods/")).unwrap();
        machine.output(machine.command("sh").args(["-c", &format!("ls {pattern}/*.log")])).success();
    });

    machine.step("why remembers a pod that was removed");
    operator.wait_for_text(&["why", "unready"], &["Launched"]);
    fs::read_dir(machine.dir().join("pods")).unwrap().for_each(|file| fs::remove_file(file.unwrap().path()).unwrap());
    operator.wait_for_text(&["why", "unready"], &["Launched", "TASK_KILLED", "[stopped]"]);

    machine.step("status counts the resources of other frameworks");
    let neighbour = pod("neighbour", json!({"containers": [{"resources": {"requests": {"cpu": "1400m"}}}]}));
    let binary = machine.binary();
    let flags = ["--master", mesos.master(), "--executor-path", binary.to_str().unwrap()];
    let _neighbour = machine.spawn_run(&neighbour.to_string(), &flags);
    let expected = json!({"total": 4.0, "mesolet": 0.1, "others": 1.5, "free": 2.4});
    wait_for("the neighbour's share", || match operator.json(&["status"])["agents"][0]["resources"]["cpus"].take() {
        cpus if cpus == expected => Ok(()),
        cpus => Err(cpus),
    });
}

#[test]
fn why_names_an_executor_that_cannot_be_fetched() {
    let machine = &Machine::without_runtime();
    let mesos = machine.start_open_mesos(&[]);
    machine.write("pods/web.yaml", pod("web", json!({"containers": [{}]})).to_string());
    // The master has no such file.
    let _scheduler =
        start_scheduler(machine, mesos.master(), &["--fetch-listen=127.0.0.1:0", "--fetch-advertise", mesos.address()]);
    let operator = Operator { machine, kubeconfig: None };
    let text = operator.why("web", "executor-fetch", "tries): Failed to launch container", "--fetch-advertise");
    assert!(text.contains("DidNotStart") && text.contains("the cause only in stderr, in the sandbox"), "{text}");
    let logs = machine.output(machine.command("grep").args(["-rh", "--include=stderr", "Failed to fetch", "agent"]));
    assert!(logs.stdout.rsplit_once("/mesolet': ").is_some_and(|(_, cause)| cause.contains("404")), "{logs}");
}

#[test]
fn a_scheduler_that_another_replaces_says_how_to_run_several() {
    let machine = &Machine::without_runtime();
    let mesos = machine.start_mesos(&[]);
    let first = start_scheduler(machine, mesos.master(), &[]);
    let journal = || fs::read_to_string(machine.dir().join("state/journal.json")).unwrap();
    let id = wait_for("its ID", || {
        let status = Operator { machine, kubeconfig: None }.run(&["status", "-o=json"]).stdout;
        Some(serde_json::from_str::<Value>(&status).ok()?["framework"]["id"].as_str()?.to_owned())
    });
    wait_for("the ID to be on record", || journal().contains(&id));
    machine.write("copy/journal.json", journal());
    let flags = ["--pods=pods", "--state-dir=copy", "--listen=127.0.0.1:0", "--executor-path=/absent"];
    let _second = machine.spawn(machine.mesolet(&["scheduler", "--master", mesos.master()]).args(flags));
    assert!(first.wait().expect_code(1).stderr.contains("leave --leader-elect on"));
}

#[test]
fn why_names_a_role_that_has_nothing_and_a_master_that_is_down() {
    let machine = &Machine::without_runtime();
    let operator = Operator { machine, kubeconfig: None };
    let mesos = machine.start_open_mesos(&["--resources=cpus(other):2;mem(other):1024"]);
    machine.check("why says how to name a scheduler", || {
        assert!(operator.run(&["why", "web"]).expect_code(1).stderr.contains("give --kubeconfig or --scheduler"));
    });
    machine.check("status recognises an address that is not a scheduler's", || {
        assert!(
            operator
                .run(&["status", "--scheduler", mesos.address()])
                .expect_code(1)
                .stderr
                .contains("is no mesolet scheduler")
        );
    });
    machine.check("why refuses a malformed name", || {
        assert!(operator.run(&["why", "a/b/c"]).expect_code(2).stderr.contains("lower-case letters"));
    });

    machine.step("why names a role that has no resources");
    machine.write("pods/web.yaml", pod("web", json!({"containers": [{}]})).to_string());
    let _scheduler = start_scheduler(machine, mesos.master(), &["--role=ours"]);
    operator.why("web", "no-offers", "under the roles that the pod may use", "Reserve resources for the role ours");
    machine.step("why and status report that the master is down");
    mesos.kill_master();
    operator.why("web", "no-master", "not subscribed", "--master");
    assert!(operator.run(&["status"]).expect_code(1).stdout.contains("NOT SUBSCRIBED"));
}

//! `run --master`.

use mesolet_integration::*;
use serde_json::json;

use super::{assert_nothing_is_left, job, long_running, script};

fn installed<'a>(mesos: &'a Mesos, binary: &'a str) -> [&'a str; 4] {
    ["--master", mesos.master(), "--executor-path", binary]
}

fn frameworks(mesos: &Mesos) -> usize {
    mesos.query("GET_FRAMEWORKS")["frameworks"].as_array().map_or(0, Vec::len)
}

on_both_runtimes!(a_fetched_executor_runs_the_pod_through_a_restart_of_its_agent);

fn a_fetched_executor_runs_the_pod_through_a_restart_of_its_agent(machine: &Machine) {
    let mesos = machine.start_mesos(&[]);
    let sh =
        "echo before; until [ -e /go ]; do sleep 0.1; done; echo during; until [ -e /end ]; do sleep 0.1; done; exit 9";
    let run = machine.spawn_run(&script("steady", sh), &["--master", mesos.master()]);
    run.wait_for_stdout("before\n");
    let fetched = &mesos.query("GET_EXECUTORS")["executors"][0]["executor_info"]["command"]["uris"][0]["value"];
    let hash = machine.output(machine.command("sha256sum").arg(machine.binary())).success().stdout;
    assert!(fetched.as_str().unwrap().ends_with(&format!("/sha256/{}/mesolet", &hash[..64])), "{fetched}");

    let container = machine.wait_for_container("steady", "main");
    mesos.kill_agent();
    machine.exec(&container, "touch /go").success();
    mesos.start_agent();
    run.wait_for_stdout("during\n");
    assert_eq!(machine.wait_for_container("steady", "main"), container);
    machine.exec(&container, "touch /end");
    assert_eq!(run.wait().expect_code(9).stdout, "before\nduring\n");
    assert_nothing_is_left(machine);
    assert_eq!(frameworks(&mesos), 0);
}

#[test]
fn mesos_ends_the_pods_of_a_run_that_is_killed() {
    let machine = Machine::start(Runtime::Docker);
    let (mesos, binary) = (machine.start_mesos(&[]), machine.binary());
    let run = machine.spawn_run(&long_running("exit 0", 600), &installed(&mesos, binary.to_str().unwrap()));
    run.wait_for_stdout("up\n");
    assert_eq!(frameworks(&mesos), 1);
    run.signal(Signal::SIGKILL);
    machine.assert_clean();
    assert_nothing_is_left(&machine);
    assert_eq!(frameworks(&mesos), 0);
}

#[test]
fn a_lost_kill_and_a_lost_shutdown_are_repeated() {
    let machine = Machine::start(Runtime::Docker);
    let (mesos, binary) = (machine.start_mesos(&[]), machine.binary());
    for kind in ["KILL", "SHUTDOWN"] {
        let rule = json!({"peer": "scheduler", "direction": "from", "type": kind, "action": "drop", "times": 1});
        mesos.add_fault(mesos.master(), &rule);
    }
    let run =
        machine.spawn_run(&long_running("echo goodbye; exit 0", 600), &installed(&mesos, binary.to_str().unwrap()));
    run.wait_for_stdout("up\n");
    run.press_ctrl_c();
    let output = run.wait().expect_code(130);
    assert!(output.stdout.ends_with("goodbye\n") && !output.stderr.contains("warning"), "{output}");
    assert_nothing_is_left(&machine);
}

#[test]
fn a_pod_that_a_remote_mesos_cannot_run_is_explained() {
    let machine = Machine::without_runtime();
    let mesos = machine.start_mesos(&[]);
    let refusal =
        |manifest: &str| machine.run_with(manifest, &installed(&mesos, "/no/such/mesolet")).expect_code(125).stderr;

    machine.check("a Secret needs --allow-plaintext-secrets", || {
        let secret =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"A": "sesame"}});
        let user = job("user", json!({"containers": [{"envFrom": [{"secretRef": {"name": "keys"}}]}]}));
        let stderr = refusal(&format!("{user}\n---\n{secret}"));
        assert!(stderr.contains("--allow-plaintext-secrets") && !stderr.contains("sesame"), "{stderr}");
    });
    let on_port = |port| job("web", json!({"containers": [{"ports": [{"containerPort": 80, "hostPort": port}]}]}));
    machine.check("--unmanaged-ports limits the ports that are not offered", || {
        let flags = [&installed(&mesos, "/no/such/mesolet")[..], &["--unmanaged-ports=none"]].concat();
        let stderr = machine.run_with(&on_port(80), &flags).expect_code(125).stderr;
        assert!(stderr.contains("needs host port 80; agents offer 31000-32000, and --unmanaged-ports"), "{stderr}");
    });
    machine.check("the agent's own port is refused", || {
        let stderr = refusal(&on_port(5051));
        assert!(stderr.contains("needs host port 5051, which is reserved for the Mesos agent"), "{stderr}");
    });
    machine.check("a refused pod launches no task", || {
        assert_eq!(mesos.tasks(), Vec::<serde_json::Value>::new());
    });

    machine.check("a missing executor is named, and the framework is torn down", || {
        let stderr = refusal(&script("hello", "true"));
        assert!(stderr.contains("its executor did not start") && stderr.contains("/no/such/mesolet"), "{stderr}");
        assert_eq!(frameworks(&mesos), 0);
    });
}

//! Securing a Mesos on which the framework already runs with no principal.

use mesolet_integration::*;
use serde_json::json;

const MASTER: &str = "127.0.0.1:5050";
const AGENT: &str = "127.0.0.1:5051";

#[test]
#[ignore = "make test-real-mesos"]
fn a_running_framework_can_be_given_a_principal() {
    let machine = &Machine::start(Runtime::Cri);
    let real = machine.real_mesos_with(Profile::Open);
    let start_agent = || super::start(machine, "agent", AGENT, &["--executor-reregistration-timeout=15secs"]);
    let (master, agent) = (super::start(machine, "master", MASTER, &[]), start_agent());
    machine.write("secret", SECRET);
    let scheduler = |flags: &[&str]| {
        let mut command = machine.mesolet(&["scheduler", "--master", real.url(), "--pods=pods", "--state-dir=state"]);
        machine.spawn(command.arg("--executor-path").arg(machine.binary()).args(flags))
    };
    let with_principal = || scheduler(&["--principal=mesolet", "--secret-file=secret"]);
    let run_pod = |name: &str| {
        machine.write(format!("pods/{name}.yaml"), pod(name, json!({"containers": [{}]})).to_string());
        machine.wait_for_container(name, "main")
    };
    let framework = || real.call(MASTER, &json!({"type": "GET_FRAMEWORKS"}))["get_frameworks"]["frameworks"][0].clone();
    std::fs::create_dir(machine.dir().join("pods")).unwrap();
    let anonymous = scheduler(&[]);
    let steady = run_pod("steady");
    drop(anonymous);

    machine.step("a master that does not authenticate frameworks lets it go on with none");
    let running = with_principal();
    running.wait_for_stderr("the framework keeps no principal");
    run_pod("second");
    drop(running);

    machine.step("one that does is explained");
    let users = json!({"credentials": [{"principal": PRINCIPAL, "secret": SECRET}]});
    let users = format!("--credentials={}", machine.write("users.json", users.to_string()).display());
    let flags = [&users, "--authenticate-http-frameworks=true", "--http-framework-authenticators=basic"];
    drop(master);
    let master = super::start(machine, "master", MASTER, &flags);
    wait_for("the agent to bring the framework back", || framework()["recovered"] == true);
    let refusal = with_principal().wait().expect_code(1).stderr;
    assert!(refusal.contains("registered with no principal") && refusal.contains("restarted master"), "{refusal}");

    machine.step("the advice works, and lasts through the next failover");
    drop((master, agent));
    let master = super::start(machine, "master", MASTER, &flags);
    let running = with_principal();
    running.wait_for_stderr("subscribed as framework");
    let _agent = start_agent();
    run_pod("third");
    drop((running, master));
    let _master = super::start(machine, "master", MASTER, &flags);
    wait_for("the agent to bring the framework back", || framework()["framework_info"]["principal"] == PRINCIPAL);
    let _running = with_principal();
    run_pod("fourth");
    assert_eq!(machine.wait_for_container("steady", "main"), steady);
}

//! Host ports that pods share, and those that another program has.

use std::net::TcpListener;

use super::*;

fn on_port(port: u16, protocol: &str) -> Value {
    json!({"containers": [{"ports": [{"containerPort": 80, "hostPort": port, "protocol": protocol}]}]})
}

/// The names of the running tasks that hold a port.
fn port_holders(mesos: &Mesos) -> Vec<Value> {
    let has_port = |task: &Value| task["resources"].as_array().unwrap().iter().any(|it| it["name"] == "ports");
    let holders = mesos.tasks().into_iter().filter(|task| task["state"] == "TASK_RUNNING" && has_port(task));
    holders.map(|task| task["name"].clone()).collect()
}

#[test]
#[ignore = "make test-long"]
fn mesos_accounts_for_a_shared_port_and_a_listener_keeps_its_own() {
    let machine = Machine::start(Runtime::Cri);
    let mesos = machine.start_mesos(&[]);
    let scheduler = Scheduler::start(&machine, &mesos, &[]);

    machine.step("two pods share a declared port, which the first one's task holds");
    for (name, protocol) in [("tcp", "TCP"), ("udp", "UDP")] {
        scheduler.add(name, on_port(31000, protocol));
        scheduler.wait_until_running(name);
    }
    wait_for("one holder", || port_holders(&mesos) == ["tcp.default"]);

    machine.step("an extra task holds it for the second pod");
    scheduler.remove("tcp");
    wait_for("the extra task", || port_holders(&mesos) == ["mesolet-extra"]);
    assert_eq!(states(&mesos, "udp"), ["TASK_RUNNING"]);
    scheduler.remove("udp");
    wait_for("the port to be free", || port_holders(&mesos).is_empty());

    machine.step("a listener keeps an undeclared port, but only for its protocol");
    let listener = TcpListener::bind(("0.0.0.0", 9100)).unwrap();
    scheduler.add("datagrams", on_port(9100, "UDP"));
    scheduler.add("exporter", on_port(9100, "TCP"));
    scheduler.wait_until_running("datagrams");
    wait_for("the rejection", || states(&mesos, "exporter").contains(&"TASK_FAILED".to_owned()));
    assert!(scheduler.pod("exporter")["ended"].to_string().contains("9100/tcp is taken by another program"));

    machine.step("the pod runs once the listener has gone");
    drop(listener);
    scheduler.wait_until_running("exporter");

    machine.step("a pod that requests the least possible runs");
    scheduler.add("tiny", json!({"containers": [{"resources": {"requests": {"cpu": "1m", "memory": "1Ki"}}}]}));
    scheduler.wait_until_running("tiny");
}

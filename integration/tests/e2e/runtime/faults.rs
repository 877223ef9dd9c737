//! A runtime that restarts or hangs.

use std::time::Duration;

use mesolet_integration::{Machine, on_both_runtimes};
use mesolet_runtime::*;

use super::node::{IDLE, Node, PATIENCE, changed, labels};

on_both_runtimes!(calls_events_and_logs_carry_on_after_the_daemon_dies_or_hangs);

fn calls_events_and_logs_carry_on_after_the_daemon_dies_or_hangs(machine: &Machine) {
    let node = Node::new(machine);
    let runtime = &node.runtime;
    let mut events = node.events();
    let pod = node.run_pod(node.sandbox_spec("p"));
    let id = node.start(&pod, node.shell("c", IDLE));
    pod.wait_for_text("c", "up\n");
    let pid = machine.containers().iter().find(|it| it.id == id.0).unwrap().pid;

    machine.kill_daemon();
    assert!(matches!(node.wait(runtime.container(&id)), Err(Error::Unavailable(_))));
    assert!(matches!(node.wait(runtime.list(&labels("p"))), Err(Error::Unavailable(_))));
    std::fs::write(format!("/proc/{pid}/fd/1"), "meanwhile\n").unwrap();
    machine.start_daemon();
    node.expect(&mut events, Event::Connected);
    assert_eq!(node.ok(runtime.sandbox(&pod.id)).unwrap().ips, pod.ips);
    assert!(matches!(node.state(&id), ContainerState::Running { .. }));
    node.exec(&id, "echo after >/proc/1/fd/1");
    pod.wait_for_text("c", "after\n");

    machine.freeze_daemon();
    let mut stop = runtime.stop_container(&id, PATIENCE);
    assert!(node.wait(async { tokio::time::timeout(Duration::from_millis(100), &mut stop).await }).is_err());
    machine.thaw_daemon();
    node.ok(stop);
    node.expect(&mut events, changed(&id));
    assert_eq!(node.exit(&id).code, 3);
    assert_eq!(pod.text("c", "stdout"), "up\nmeanwhile\nafter\n");
}

//! A runtime that restarts or hangs.

use std::time::Duration;

use mesolet_integration::{Machine, on_both_runtimes};
use mesolet_runtime::*;

use super::driver::{Driver, IDLE, TIMEOUT, changed, labels};

on_both_runtimes!(calls_events_and_logs_carry_on_after_the_daemon_dies_or_hangs);

fn calls_events_and_logs_carry_on_after_the_daemon_dies_or_hangs(machine: &Machine) {
    let driver = Driver::new(machine);
    let runtime = &driver.runtime;
    let mut events = driver.events();
    let pod = driver.run_pod(driver.sandbox_spec("p"));
    let id = driver.start(&pod, driver.shell("c", IDLE));
    pod.wait_for_text("c", "up\n");
    let pid = machine.containers().iter().find(|it| it.id == id.0).unwrap().pid;

    machine.step("calls fail while the daemon is dead, and work after its restart");
    machine.kill_daemon();
    assert!(matches!(driver.wait(runtime.container(&id)), Err(Error::Unavailable(_))));
    assert!(matches!(driver.wait(runtime.list(&labels("p"))), Err(Error::Unavailable(_))));
    std::fs::write(format!("/proc/{pid}/fd/1"), "meanwhile\n").unwrap();
    machine.start_daemon();
    driver.expect(&mut events, Event::Connected);
    assert_eq!(driver.ok(runtime.sandbox(&pod.id)).unwrap().ips, pod.ips);
    assert!(matches!(driver.state(&id), ContainerState::Running { .. }));
    driver.exec(&id, "echo after >/proc/1/fd/1");
    pod.wait_for_text("c", "after\n");

    machine.step("a call waits for a frozen daemon");
    machine.freeze_daemon();
    let mut stop = runtime.stop_container(&id, TIMEOUT);
    assert!(driver.wait(async { tokio::time::timeout(Duration::from_millis(100), &mut stop).await }).is_err());
    machine.thaw_daemon();
    driver.ok(stop);
    driver.expect(&mut events, changed(&id));
    assert_eq!(driver.exit(&id).code, 3);
    assert_eq!(pod.text("c", "stdout"), "up\nmeanwhile\nafter\n");
}

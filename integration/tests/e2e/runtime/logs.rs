//! Logs are in the CRI format, whole, and hold each line once.

use std::fs;
use std::time::Duration;

use mesolet_integration::{Machine, on_both_runtimes, wait_for};
use mesolet_runtime::*;

use super::driver::{Driver, IDLE, printed};

on_both_runtimes!(a_log_is_complete_when_the_exit_is_reported, a_log_continues_through_rotation_and_a_new_kubelet);

fn numbers(range: std::ops::RangeInclusive<u32>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

fn a_log_is_complete_when_the_exit_is_reported(machine: &Machine) {
    let driver = Driver::new(machine);
    let pod = driver.host_network_pod("p");
    // containerd 1.6 closes a container's pipes at its exit, read or not, so there it must run until its `last` line is
    // logged.
    let is_cri = machine.runtime() == mesolet_integration::Runtime::Cri;
    let linger = if is_cri { "; sleep 3600" } else { "" };
    let run = |spec: ContainerSpec, last: &str| {
        let name = spec.name.clone();
        let id = driver.start(&pod, spec);
        if is_cri {
            pod.wait_for_text(&name, last);
            driver.ok(driver.runtime.stop_container(&id, Duration::ZERO));
        }
        driver.exit(&id);
    };
    let long = r#"printf '%0100000d\n%016384d\n\ncrlf\r\n' 0 0"#;
    let expected = format!("{}\n{}\n\ncrlf\n", "0".repeat(100_000), "0".repeat(16384));

    machine.check("long lines and binary output are kept", || {
        let script = format!(r#"{long}; printf '\377\n' >&2; seq 5000; printf end{linger}"#);
        run(driver.shell("piped", &script), "\n5000\n");
        let log = fs::read(pod.log("piped")).unwrap();
        assert!(printed(&log, "stdout") == format!("{expected}{}end", numbers(1..=5000)).as_bytes());
        assert_eq!(printed(&log, "stderr"), b"\xff\n");
    });

    machine.check("a terminal's output is kept", || {
        let script = format!("[ -t 0 ] && {long} && echo error >&2; printf end{linger}");
        run(ContainerSpec { tty: true, stdin: true, ..driver.shell("terminal", &script) }, "error");
        let terminal = pod.text("terminal", "stdout");
        assert!(terminal.replace('\r', "") == format!("{expected}error\nend"), "{:?}", terminal.replace('0', ""));
    });

    machine.check("a removal waits for the log", || {
        let removed = driver.start(&pod, driver.shell("removed", "seq 5000; touch /tmp/done; sleep 3600"));
        driver.exec(&removed, "until [ -e /tmp/done ]; do sleep 0.05; done");
        if is_cri {
            pod.wait_for_text("removed", "\n5000\n");
        }
        driver.ok(driver.runtime.remove_container(&removed));
        assert!(pod.text("removed", "stdout") == numbers(1..=5000));
    });
}

fn a_log_continues_through_rotation_and_a_new_kubelet(machine: &Machine) {
    let first = Driver::new(machine);
    let pod = first.host_network_pod("p");
    let id = first.start(&pod, first.shell("c", IDLE));
    let ends_unseen = first.start(&pod, first.shell("unseen", IDLE));
    let print = |driver: &Driver, id, range: &str| driver.exec(id, &format!("seq {range} >/proc/1/fd/1"));
    let (log, rotated) = (pod.log("c"), pod.log("c").with_extension("log.20240101-000000"));
    pod.wait_for_text("c", "up");
    pod.wait_for_text("unseen", "up");
    print(&first, &id, "1 100");
    pod.wait_for_text("c", "\n100\n");
    machine.step("the log is rotated");
    fs::rename(&log, &rotated).unwrap();
    first.ok(first.runtime.reopen_log(&id));
    assert!(log.exists());
    drop(first);

    machine.step("a new kubelet continues the log");
    let second = Driver::new(machine);
    print(&second, &id, "101 200");
    second.ok(second.runtime.adopt_container(&id, &log));
    print(&second, &id, "201 300");
    pod.wait_for_text("c", "\n300\n");
    drop(second);

    machine.step("a new kubelet reads the log of a container that has exited");
    let third = Driver::new(machine);
    print(&third, &ends_unseen, "1 3");
    third.ok(third.runtime.stop_container(&ends_unseen, super::driver::TIMEOUT));
    third.ok(third.runtime.adopt_container(&ends_unseen, &pod.log("unseen")));
    third.exit(&ends_unseen);
    assert_eq!(pod.text("unseen", "stdout"), "up\n1\n2\n3\n");

    machine.step("no line is lost or repeated");
    third.ok(third.runtime.adopt_container(&id, &log));
    print(&third, &id, "301 400");
    wait_for("the last line", || pod.text("c", "stdout").ends_with("\n400\n"));
    assert_eq!(printed(&fs::read(rotated).unwrap(), "stdout"), format!("up\n{}", numbers(1..=100)).as_bytes());
    assert_eq!(pod.text("c", "stdout"), numbers(101..=400));
}

//! Runs that are cut short.

use mesolet_integration::*;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use serde_json::json;

use super::{assert_in_order, assert_nothing_is_left, long_running, node_directories, script};

on_any_mesos!(ctrl_c_stops_the_pod_gracefully, killing_run_leaves_nothing);
on_both_runtimes!(killing_the_supervisor_ends_the_run_and_leaves_nothing);

fn ctrl_c_stops_the_pod_gracefully(machine: &Machine) {
    let run = machine.spawn_run(&long_running("echo goodbye; exit 0", 600), &[]);
    run.wait_for_stdout("up\n");
    run.press_ctrl_c();
    let output = run.wait().expect_code(130);
    assert_eq!(output.stdout, "up\ngoodbye\n");
    assert_in_order(&output.stderr, &["waiting up to 10m", "exited with code 0", "pod long-running stopped"]);
    assert_nothing_is_left(machine);
}

fn killing_run_leaves_nothing(machine: &Machine) {
    let run = machine.spawn_run(&long_running("exit 0", 600), &[]);
    run.wait_for_stdout("up\n");
    assert_eq!(machine.containers().len(), 2);
    run.signal(Signal::SIGKILL);
    machine.assert_clean();
    assert_nothing_is_left(machine);
}

fn killing_the_supervisor_ends_the_run_and_leaves_nothing(machine: &Machine) {
    let run = machine.spawn_run(&long_running("", 600), &[]);
    run.wait_for_stdout("up\n");
    assert_eq!(node_directories(machine).len(), 1);
    machine.processes().into_iter().find(ProcessInfo::is_supervisor).unwrap().signal(Signal::SIGKILL);
    let output = run.wait().expect_code(125);
    assert!(output.stderr.contains("cannot run pod long-running: its task ended as TASK_FAILED"), "{output}");
    // `run` can wait for the warden only on the Mesos inside it.
    if !machine.flags_for_run(&[]).is_empty() {
        machine.assert_clean();
    }
    assert_eq!((machine.containers(), node_directories(machine)), (vec![], vec![]));
    machine.assert_clean();
}

#[test]
fn killing_run_as_soon_as_it_makes_its_directory_leaves_nothing() {
    let machine = Machine::start(Runtime::Docker);
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC).unwrap();
    inotify.add_watch("/var/lib", AddWatchFlags::IN_CREATE).unwrap();
    let run = machine.spawn_run(&long_running("exit 0", 600), &[]);
    let pid = nix::unistd::Pid::from_raw(run.pid());
    // Polling would come after the warden's start, which takes milliseconds.
    std::thread::spawn(move || {
        let is_node = |name: std::ffi::OsString| name.to_string_lossy().starts_with("mesolet-run-");
        while !inotify.read_events().unwrap().into_iter().filter_map(|event| event.name).any(is_node) {}
        nix::sys::signal::kill(pid, Signal::SIGKILL).unwrap();
    });
    run.wait().expect_code(137);
    machine.assert_clean();
    assert_nothing_is_left(&machine);
}

#[test]
fn a_second_signal_kills_a_pod_that_will_not_stop() {
    let machine = Machine::start(Runtime::Docker);
    let run = machine.spawn_run(&long_running("echo not yet", 600), &[]);
    run.wait_for_stdout("up\n");
    run.signal(Signal::SIGTERM);
    run.wait_for_stdout("not yet\n");
    run.press_ctrl_c();
    let output = run.wait().expect_code(130);
    assert!(output.stderr.contains("exited with code 137"), "{output}");
    assert_nothing_is_left(&machine);
}

#[test]
fn an_output_error_ends_the_run() {
    let machine = Machine::start(Runtime::Docker);
    let sh = "trap 'exit 0' TERM; while true; do echo line; sleep 0.05; done";
    let chatty = pod("chatty", json!({"containers": [{"sh": sh}]}));
    let manifest = machine.write("chatty.yaml", chatty.to_string());
    let flags = machine.flags_for_run(&[]);
    let shell = |line: &str| {
        let mut bash = machine.mesos_client("bash");
        machine.output(bash.args(["-o", "pipefail", "-c", line]).arg(machine.binary()).arg(&manifest).args(&flags))
    };
    machine.check("a closed pipe ends the run quietly", || {
        let output = shell(r#""$0" run - "${@:2}" <"$1" | head -n 1"#).expect_code(141);
        assert_eq!(output.stdout, "line\n");
        assert!(!output.stderr.contains("error"), "{output}");
        assert_nothing_is_left(&machine);
    });

    machine.check("a full disk ends the run with an error", || {
        let output = shell(r#""$0" run "$@" >/dev/full"#).expect_code(125);
        assert!(output.stderr.contains("cannot write the output: No space left"), "{output}");
        assert_nothing_is_left(&machine);
    });
}

#[test]
fn quiet_shows_only_the_output() {
    let output = Machine::start(Runtime::Docker).run_with(&script("hush", "echo hi"), &["--quiet"]).success();
    assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("hi\n", ""));
}

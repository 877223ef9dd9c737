//! Container logs on disk.

use std::fs;
use std::path::{Path, PathBuf};

use mesolet_integration::{Machine, Runtime, on_both_runtimes, pod, wait_for};
use serde_json::json;

on_both_runtimes!(log_files_are_managed_as_upstream_does, run_prints_every_line_across_rotations);

fn files(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

/// Each record without its time, which is checked.
fn records(file: &Path) -> Vec<String> {
    let record = |line: &str| {
        let (time, rest) = line.split_once(' ').unwrap();
        assert!(time.starts_with("20") && time.as_bytes()[10] == b'T', "{line}");
        rest.to_owned()
    };
    let text = fs::read_to_string(file).unwrap_or_default();
    text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).map(record).collect()
}

fn log_files_are_managed_as_upstream_does(machine: &Machine) {
    let kubelet = machine.start_kubelet(&[
        "--container-log-max-size=1Ki",
        "--container-log-max-files=3",
        "--container-log-monitor-interval=100ms",
    ]);
    // For each file that the test creates, the container prints one line that is long enough for a rotation.
    let script =
        "echo hello >&2; for n in 1 2 3; do until [ -e /tmp/$n ]; do sleep 0.05; done; printf \"$n%02000d\\n\" 0; done
        until [ -e /tmp/4 ]; do sleep 0.05; done; echo last; exec sleep 3600";
    kubelet.add("talker", json!({"containers": [{"sh": script}]}));
    let uid = kubelet.wait_for_status("talker", "/phase", "Running")["metadata"]["uid"].as_str().unwrap().to_owned();
    let container = machine.wait_for_container("talker-node1", "main");
    let dir = PathBuf::from(format!("/var/log/pods/default_talker-node1_{uid}/main"));
    let link = PathBuf::from(format!("/var/log/containers/talker-node1_default_main-{}.log", container.id));
    machine.check("the log and its link are at upstream's paths", || {
        wait_for("the first line", || records(&link) == ["stderr F hello"]);
        assert_eq!(fs::read_link(&link).unwrap(), dir.join("0.log"));
    });

    machine.check("logs rotate, and only the newest files are kept", || {
        let last_records = || {
            let start = |file: &PathBuf| records(file).last().map(|record| record.chars().take(13).collect());
            files(&dir).iter().map(|file| start(file).unwrap_or_default()).collect::<Vec<String>>()
        };
        for (order, expected) in [
            (1, &["", "stdout F 1000"][..]),
            (2, &["", "stdout F 1000", "stdout F 2000"]),
            (3, &["", "stdout F 2000", "stdout F 3000"]),
            (4, &["stdout F last", "stdout F 2000", "stdout F 3000"]),
        ] {
            fs::write(format!("/proc/{}/root/tmp/{order}", container.pid), "").unwrap();
            wait_for(&format!("{expected:?}"), || {
                Some(last_records()).filter(|found| found != expected).map_or(Ok(()), Err)
            });
        }
    });
    machine.step("the logs go with their pod");
    kubelet.remove("talker");
    assert_eq!((files("/var/log/pods"), files("/var/log/containers")), (vec![], vec![]));
}

fn run_prints_every_line_across_rotations(machine: &Machine) {
    let script = "for n in $(seq 0 29); do for i in $(seq ${n}01 $((n + 1))00); do echo $i; done; sleep 0.1; done";
    let manifest = pod("counter", json!({"restartPolicy": "Never", "containers": [{"sh": script}]}));
    let flags =
        ["--container-log-max-size=1Ki", "--container-log-max-files=100", "--container-log-monitor-interval=100ms"];
    let output = machine.run_with(&manifest.to_string(), &flags).success();
    let mut numbers: Vec<u32> = output.stdout.lines().map(|line| line.parse().unwrap()).collect();
    // containerd writes to both files for a moment.
    if machine.runtime() == Runtime::Cri {
        numbers.sort();
    }
    assert!(numbers == Vec::from_iter(1..=3000), "got {} lines", numbers.len());
}

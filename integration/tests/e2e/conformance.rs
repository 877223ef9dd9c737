//! The two conformance suites, which are Python programs: the kubelet's on a local cluster, and Mesos's on the local
//! Mesos.

use std::env;
use std::path::Path;
use std::process::Command;

use mesolet_integration::{Machine, Runtime};

/// Python from `make setup`, in the directory of a suite.
pub(crate) fn python(machine: &Machine, suite: &str) -> Command {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut python = machine.command(here.join("../target/venv/bin/python"));
    python.current_dir(here.join(suite));
    python
}

#[track_caller]
fn assert_passes(suite: &mut Command) {
    assert!(suite.status().expect("cannot run Python; run `make setup`").success(), "cases failed; see above");
}

#[test]
fn mesos_cases() {
    let machine = Machine::without_runtime();
    assert_passes(python(&machine, "mesos-conformance").arg("run.py").arg(machine.binary()));
}

fn run_kubelet_cases(runtime: Runtime, folder: &str) {
    let machine = Machine::without_runtime();
    // Several cases at a time request more than a small machine has, but use little of it.
    let cluster = machine.start_cluster(runtime, 2, &["--arg=agent=--resources=cpus:8;mem:8192"]);
    let mut suite = python(&machine, "kubelet-conformance");
    suite.env("KUBECONFIG", cluster.kubeconfig()).args(["run.py", folder]);
    for (flag, variable, default) in [("--only", "ONLY", "*"), ("--jobs", "JOBS", "8")] {
        suite.arg(flag).arg(env::var(variable).unwrap_or_else(|_| default.to_owned()));
    }
    assert_passes(&mut suite);
    cluster.assert_tasks_match_pods();
}

mod kubelet_cases {
    use super::{Runtime, run_kubelet_cases};

    #[test]
    fn cri() {
        run_kubelet_cases(Runtime::Cri, "cases");
    }

    #[test]
    #[ignore = "make test-kubelet-conformance"]
    fn docker() {
        run_kubelet_cases(Runtime::Docker, "cases");
    }
}

mod kubelet_more_cases {
    use super::{Runtime, run_kubelet_cases};

    #[test]
    #[ignore = "make test-kubelet-conformance"]
    fn cri() {
        run_kubelet_cases(Runtime::Cri, "more");
    }

    #[test]
    #[ignore = "make test-kubelet-conformance"]
    fn docker() {
        run_kubelet_cases(Runtime::Docker, "more");
    }
}

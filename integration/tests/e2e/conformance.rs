//! The two conformance suites, which are Python programs: the kubelet's on a local cluster, and Mesos's on the local
//! Mesos.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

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

#[test]
fn official_list_gives_every_test_a_case_or_a_reason() {
    let suite = Path::new(env!("CARGO_MANIFEST_DIR")).join("kubelet-conformance");
    let list = fs::read_to_string(suite.join("OFFICIAL.tsv")).unwrap();
    let mut tests = BTreeSet::new();
    let mut problems = Vec::new();
    for row in list.lines().skip(1) {
        let [test, _source, cases, reason] = Vec::from_iter(row.split('\t'))[..] else {
            panic!("a row does not have four columns: {row}");
        };
        tests.insert(test);
        let cases = Vec::from_iter(cases.split_whitespace().filter(|case| *case != "-"));
        if cases.is_empty() && matches!(reason.trim(), "" | "-") {
            problems.push(format!("{test}: neither a case nor a reason"));
        }
        for case in cases {
            if !suite.join(format!("{case}.yaml")).is_file() {
                problems.push(format!("{test}: there is no case {case}"));
            }
        }
    }
    assert!(problems.is_empty(), "{problems:#?}");
    assert_eq!(tests.len(), 301, "the manual states this number");
}

/// Runs a folder of cases on a new cluster with default flags. Those of a `serial` folder each get it to themselves.
fn run_kubelet_cases(runtime: Runtime, folder: &str) {
    let machine = Machine::without_runtime();
    let cluster = machine.start_cluster(runtime, 2, &[]);
    let setting = |variable, default: &str| env::var(variable).unwrap_or_else(|_| default.to_owned());
    let mut suite = python(&machine, "kubelet-conformance");
    suite.env("KUBECONFIG", cluster.kubeconfig()).args(["run.py", folder, "--only", &setting("ONLY", "*")]);
    if folder.ends_with("serial") {
        suite.arg("--alone");
    } else {
        suite.args(["--jobs", &setting("JOBS", "8")]);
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

/// A module with a test for each runtime, which `make test` leaves out.
macro_rules! long_kubelet_cases {
    ($module:ident, $folder:literal) => {
        mod $module {
            use super::{Runtime, run_kubelet_cases};

            #[test]
            #[ignore = "make test-kubelet-conformance"]
            fn cri() {
                run_kubelet_cases(Runtime::Cri, $folder);
            }

            #[test]
            #[ignore = "make test-kubelet-conformance"]
            fn docker() {
                run_kubelet_cases(Runtime::Docker, $folder);
            }
        }
    };
}

long_kubelet_cases!(kubelet_serial_cases, "serial");
long_kubelet_cases!(kubelet_more_cases, "more");
long_kubelet_cases!(kubelet_official_cases, "official");
long_kubelet_cases!(kubelet_official_serial_cases, "official-serial");

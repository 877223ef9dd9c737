//! The kubelet conformance suite, through `kubectl`, on a local cluster of two agents.

use std::env;
use std::path::Path;

use mesolet_integration::{Machine, Runtime};

fn passes(runtime: Runtime, folder: &str) {
    let machine = Machine::without_runtime();
    // Several cases at a time ask for more than a small machine has, and use little of it.
    let cluster = machine.start_cluster(runtime, 2, &["--arg=agent=--resources=cpus:8;mem:8192"]);
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut suite = machine.command(here.join("../target/venv/bin/python"));
    suite
        .env("KUBECONFIG", cluster.kubeconfig())
        .current_dir(here.join("kubelet-conformance"))
        .args(["run.py", folder]);
    for (flag, variable, default) in [("--only", "ONLY", "*"), ("--jobs", "JOBS", "8")] {
        suite.arg(flag).arg(env::var(variable).unwrap_or_else(|_| default.to_owned()));
    }
    assert!(suite.status().expect("cannot run Python; run `make setup`").success(), "cases failed; see above");
    cluster.assert_tasks_match_pods();
}

macro_rules! folders {
    ($($folder:ident),+) => {$(
        mod $folder {
            #[test]
            #[ignore = "make test-kubelet-conformance"]
            fn docker() {
                super::passes(super::Runtime::Docker, stringify!($folder));
            }

            #[test]
            #[ignore = "make test-kubelet-conformance"]
            fn cri() {
                super::passes(super::Runtime::Cri, stringify!($folder));
            }
        }
    )+};
}

folders!(cases, more);

//! `make test-upgrade`: the pods and files of the last release keep working under this version.
//!
//! | module | upgrades |
//! |---|---|
//! | `cluster` | A local cluster with serving pods and a claim. |
//! | `crashes` | An executor, whose new child then crashes. |
//! | `files` | A scheduler with `--pods`, whose agent fetches the executor. |
//! | `kubelet` | A standalone kubelet. |
//! | `network` | A cluster with a CNI network, and one whose bridge must go. |

mod cluster;
mod crashes;
mod files;
mod kubelet;
mod network;

use std::path::{Path, PathBuf};
use std::{env, fs};

use mesolet_integration::{Machine, Runtime, binary_under_test, http, wait_for};
use serde_json::{Value, json};

fn released() -> PathBuf {
    env::var_os("MESOLET_RELEASED").expect("MESOLET_RELEASED names the released binary; run `make test-upgrade`").into()
}

/// Installs the binary under test in the place of the released one, and returns its SHA-256.
fn install_new(machine: &Machine) -> String {
    let sha256 =
        || machine.output(machine.command("sha256sum").arg(machine.binary())).success().stdout[..64].to_owned();
    let old = sha256();
    machine.install(&binary_under_test());
    let new = sha256();
    assert_ne!(old, new, "the binary under test is the released one");
    new
}

/// Waits until the scheduler at `address` has this many executors, all on its own program.
#[track_caller]
fn wait_for_rollout(address: &str, executors: usize, sha256: &str) {
    wait_for("the rollout", || {
        let reply = http::get(address, "/api/v1/agents").and_then(http::Reply::ok).map_err(|it| it.to_string())?;
        let is_new = |agent: &&Value| agent["rollout"] == "current" && agent["executorSha256"] == sha256;
        let upgraded = reply.json().as_array().unwrap().iter().filter(is_new).count();
        if upgraded == executors { Ok(()) } else { Err(reply.text()) }
    });
}

/// A `Never` pod of which an init container and a container have ended, and one runs on. Each appends its name to
/// `/scratch/runs`, which is in an `emptyDir`.
fn half_finished() -> Value {
    let container = |name: &str, rest: &str| {
        let mounts = json!([{"name": "scratch", "mountPath": "/scratch"}]);
        json!({"name": name, "sh": format!("echo {name} >>/scratch/runs; {rest}"), "volumeMounts": mounts})
    };
    json!({
        "restartPolicy": "Never",
        "volumes": [{"name": "scratch", "emptyDir": {}}],
        "initContainers": [container("init", "true")],
        "containers": [container("ended", "exit 3"), container("main", "exec sleep 3600")],
    })
}

#[track_caller]
fn assert_each_ran_once(runs: &str) {
    let mut names = Vec::from_iter(runs.lines());
    names.sort_unstable();
    assert_eq!(names, ["ended", "init", "main"]);
}

/// With `RECORD=DIR`, keeps what the released version wrote on containerd, as the fixtures of `make test`.
struct Fixtures(Option<PathBuf>);

impl Fixtures {
    fn new(runtime: Runtime) -> Self {
        Self(env::var_os("RECORD").filter(|dir| !dir.is_empty() && runtime == Runtime::Cri).map(PathBuf::from))
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        if let Some(dir) = &self.0 {
            fs::create_dir_all(dir.join(name).parent().unwrap()).unwrap();
            fs::write(dir.join(name), contents).unwrap();
        }
    }

    /// Each of `entries` is a file in `from`, or a directory of files.
    fn copy(&self, name: &str, from: &Path, entries: &[&str]) {
        for entry in entries {
            let (name, path) = (format!("{name}/{entry}"), from.join(entry));
            if !path.is_dir() {
                self.write(&name, fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display())));
                continue;
            }
            for file in fs::read_dir(path).unwrap().flatten() {
                self.write(&format!("{name}/{}", file.file_name().display()), fs::read(file.path()).unwrap());
            }
        }
    }
}

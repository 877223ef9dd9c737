//! What a scheduler shows its operator: `status`, `why`, who may read its port, its dashboard, and its alerts.

mod browser;
mod cluster;
mod dashboard;
mod files;
mod metrics;
mod port;

use std::fs;

use mesolet_integration::{Machine, Output, Process, http, wait_for};
use serde_json::{Value, json};

const LISTEN: &str = "127.0.0.1:10251";

/// Starts a scheduler on the directory `pods`, and returns when it leads.
fn start_scheduler(machine: &Machine, master: &str, flags: &[&str]) -> Process {
    fs::create_dir_all(machine.dir().join("pods")).unwrap();
    let mut command = machine.mesolet(&["scheduler", "--master", master, "--pods=pods", "--state-dir=state"]);
    if !flags.iter().any(|flag| flag.starts_with("--fetch")) {
        command.arg("--executor-path").arg(machine.binary());
    }
    let process = machine.spawn(command.args(flags));
    process.wait_until("its lead", || http::get(LISTEN, "/metrics").is_ok_and(|it| it.text().contains("_leader 1")));
    process
}

/// Runs `status` and `why`, with no settings but an optional `KUBECONFIG`.
struct Operator<'a> {
    machine: &'a Machine,
    kubeconfig: Option<&'a std::path::Path>,
}

impl Operator<'_> {
    fn command(&self, args: &[&str]) -> std::process::Command {
        let mut command = self.machine.mesolet(args);
        command.envs(self.kubeconfig.map(|path| ("KUBECONFIG", path)));
        command
    }

    /// Not `Machine::output`, which would keep a log file for every poll.
    fn run(&self, args: &[&str]) -> Output {
        let output = self.command(args).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Output { code: output.status.code().unwrap(), stdout, stderr }
    }

    /// Waits until the text has all the words, and returns it.
    #[track_caller]
    fn wait_for_text(&self, args: &[&str], words: &[&str]) -> String {
        wait_for(&format!("{args:?} to say {words:?}"), || match self.run(args) {
            output if output.code == 0 && words.iter().all(|word| output.stdout.contains(word)) => Ok(output.stdout),
            output => Err(output.to_string().lines().map(str::to_owned).collect::<Vec<_>>()),
        })
    }

    /// Waits until `why` ends with this cause, with `detail` in its reason and `fix` among its fixes.
    #[track_caller]
    fn why(&self, pod: &str, cause: &str, detail: &str, fix: &str) -> String {
        let text = wait_for(&format!("the cause of {pod} to be {cause}, with {detail:?} and {fix:?}"), || {
            let output = self.run(&["why", pod]);
            let explanation = output.stdout.rsplit_once("\nWhy  ").and_then(|(_, rest)| rest.split_once("\nFix  "));
            let right = explanation.is_some_and(|(reason, fixes)| {
                reason.ends_with(&format!("[{cause}]")) && reason.contains(detail) && fixes.contains(fix)
            });
            if right {
                Ok(output.success().stdout)
            } else {
                Err(output.to_string().lines().map(str::to_owned).collect::<Vec<_>>())
            }
        });
        println!("{text}");
        text
    }

    /// [`Self::why`] as a named check.
    fn check_why(&self, pod: &str, cause: &str, detail: &str, fix: &str) {
        self.machine.check(&format!("why {pod} gives the cause {cause}"), || _ = self.why(pod, cause, detail, fix));
    }

    #[track_caller]
    fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[args, &["-o", "json"]].concat()).success().stdout).unwrap()
    }
}

/// The specs of pods that start but are unhealthy, by name.
fn unhealthy_pods() -> [(&'static str, Value); 4] {
    let probe =
        json!({"exec": {"command": ["sh", "-c", "echo not today; exit 1"]}, "periodSeconds": 1, "failureThreshold": 1});
    let limits = json!({"limits": {"memory": "32Mi"}});
    [
        ("crashing", json!({"containers": [{"sh": "exit 3"}]})),
        ("unready", json!({"containers": [{"readinessProbe": probe}]})),
        ("unlive", json!({"containers": [{"livenessProbe": probe}]})),
        (
            "greedy",
            json!({"containers": [{"sh": "sleep 1; exec dd if=/dev/zero of=/dev/null bs=200M", "resources": limits}]}),
        ),
    ]
}

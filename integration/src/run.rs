//! `mesolet run` on a machine.

use crate::machine::Machine;
use crate::mesos::ELECTION;
use crate::process::{Output, Process};
use crate::settings::mesos_installation;

impl Machine {
    /// Runs `mesolet run` until it exits.
    #[track_caller]
    pub fn run(&self, manifest: &str) -> Output {
        self.run_with(manifest, &[])
    }

    #[track_caller]
    pub fn run_with(&self, manifest: &str, flags: &[&str]) -> Output {
        self.spawn_run(manifest, flags).wait()
    }

    pub fn spawn_run(&self, manifest: &str, flags: &[&str]) -> Process {
        let (resources, others): (Vec<&str>, Vec<&str>) = flags.iter().partition(|it| it.starts_with("--resources="));
        let chosen = flags.iter().any(|flag| flag.starts_with("--master"));
        let mesos = if chosen { Vec::new() } else { self.flags_for_run(&resources) };
        // On real Mesos, `--resources` goes to the agent instead of `run`.
        let flags = if mesos.is_empty() { flags } else { &others };
        let mut command = self.mesolet(&["run"]);
        command.arg(self.write(format!("manifests/pod-{}.yaml", self.next_number()), manifest)).args(flags);
        self.spawn(command.args(mesos))
    }

    /// The flags that make `run` use real Mesos, if the environment names one. The first call starts that Mesos.
    pub fn flags_for_run(&self, agent_flags: &[&str]) -> Vec<String> {
        if let Some(master) = &self.master {
            return vec![format!("--master={master}")];
        }
        if mesos_installation().is_none() {
            return Vec::new();
        }
        self.mesos_for_runs.get_or_init(|| self.start_mesos(agent_flags).into_processes());
        // `run` allows Secrets by itself on its embedded Mesos.
        vec![format!("--master={ELECTION}"), "--allow-plaintext-secrets".to_owned()]
    }
}

//! A Mesos master and agent on a machine.

use std::ffi::OsStr;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use serde_json::{Value, json};

use crate::http::{self, Reply};
use crate::machine::Machine;
use crate::process::Process;
use crate::real_mesos::{PRINCIPAL, RealMesos};
use crate::settings::mesos_installation;
use crate::wait::wait_for;

const MASTER: &str = "127.0.0.1:5050";
const AGENT: &str = "127.0.0.1:5051";
/// Where a real master stands for election. A cluster on the same machine has another path.
pub(crate) const ELECTION: &str = "zk://127.0.0.1:2181/machine";

/// A master with one agent. By default it is the local Mesos, which takes fault rules. With `MESOLET_TEST_MESOS` it is
/// Apache Mesos, which a test can only kill. With `MESOLET_TEST_MASTER` it is already running, and must be left alone.
pub struct Mesos<'m> {
    machine: &'m Machine,
    real: Option<&'m RealMesos>,
    master_flags: Vec<String>,
    agent_flags: Vec<String>,
    master: Mutex<Option<Process>>,
    agent: Mutex<Option<Process>>,
}

impl Machine {
    /// Returns once the agent has registered.
    pub fn start_mesos(&self, agent_flags: &[&str]) -> Mesos<'_> {
        self.start_mesos_with(&[], agent_flags)
    }

    pub fn start_mesos_with(&self, master_flags: &[&str], agent_flags: &[&str]) -> Mesos<'_> {
        let owned = |flags: &[&str]| flags.iter().map(|&flag| flag.to_owned()).collect();
        let (master_flags, agent_flags) = (owned(master_flags), owned(agent_flags));
        let real = mesos_installation().filter(|_| self.master.is_none()).map(|_| self.real_mesos());
        let (master, agent) = Default::default();
        let mesos = Mesos { machine: self, real, master_flags, agent_flags, master, agent };
        if self.master.is_some() {
            assert!(mesos.master_flags.is_empty() && mesos.agent_flags.is_empty(), "flags need on_both_runtimes!");
        } else {
            mesos.start_master();
            mesos.start_agent();
        }
        wait_for("an agent to register", || mesos.query("GET_AGENTS")["agents"][0]["active"] == true);
        mesos
    }

    /// Starts a Mesos that speaks plain HTTP and asks for no credentials, even if it is Apache Mesos.
    pub fn start_open_mesos(&self, agent_flags: &[&str]) -> Mesos<'_> {
        if mesos_installation().is_some() {
            self.open_real_mesos();
        }
        self.start_mesos(agent_flags)
    }

    /// An operator call to one of this machine's masters or agents, at `host:port`; `null` if it has no result.
    #[track_caller]
    pub fn call_mesos(&self, address: &str, call: &Value) -> Value {
        if let Some(real) = self.real_mesos.get() {
            return real.call(address, call);
        }
        self.try_call_mesos(address, call).unwrap()
    }

    /// As [`Self::call_mesos`], with one attempt, for a Mesos that may be away.
    pub fn try_call_mesos(&self, address: &str, call: &Value) -> io::Result<Value> {
        let body = match self.real_mesos.get() {
            Some(real) => real.request(address, "/api/v1", Some(call)).map_err(io::Error::other)?.into_bytes(),
            None => http::post_json(address, "/api/v1", call)?.ok()?.body,
        };
        Ok(if body.is_empty() { Value::Null } else { serde_json::from_slice(&body)? })
    }
}

impl Mesos<'_> {
    /// For `--master`: [`Self::address`], or with `MESOLET_TEST_MESOS` a `zk://` URL.
    pub fn master(&self) -> &str {
        if self.real.is_some() { ELECTION } else { self.address() }
    }

    /// `host:port` of the master.
    pub fn address(&self) -> &str {
        self.machine
            .master
            .as_deref()
            .map_or(MASTER, |master| master.trim_start_matches("http://").trim_end_matches('/'))
    }

    /// `None` for the local Mesos, and for one that was already running.
    pub fn real(&self) -> Option<&RealMesos> {
        self.real
    }

    /// `host:port` of the machine's own agent.
    pub fn agent(&self) -> &str {
        self.assert_local();
        AGENT
    }

    /// The result of an operator call that takes no argument, such as `GET_TASKS`.
    #[track_caller]
    pub fn query(&self, kind: &str) -> Value {
        self.call(&json!({"type": kind}))[kind.to_lowercase()].take()
    }

    /// Any operator call; `null` if it has no result.
    #[track_caller]
    pub fn call(&self, call: &Value) -> Value {
        self.machine.call_mesos(self.address(), call)
    }

    /// As [`Self::call`], but as mesolet's principal, which alone may name itself in a reservation or a volume.
    #[track_caller]
    pub fn call_as_mesolet(&self, call: &Value) -> Value {
        match self.real {
            Some(real) => real.call_as(PRINCIPAL, self.address(), call),
            None => self.call(call),
        }
    }

    /// Every task that the master knows: live, unreachable, then completed. It leaves out those that only start a
    /// kubelet.
    pub fn tasks(&self) -> Vec<Value> {
        let lists = self.query("GET_TASKS");
        ["tasks", "unreachable_tasks", "completed_tasks"]
            .iter()
            .filter_map(|list| lists[list].as_array())
            .flatten()
            .filter(|task| task["name"] != "mesolet-start")
            .cloned()
            .collect()
    }

    /// The master keeps its state from an earlier run. Returns when it answers.
    pub fn start_master(&self) {
        let process = self.start("master", MASTER, "master", &self.master_flags);
        *self.master.lock().unwrap() = Some(process);
    }

    pub fn start_agent(&self) {
        let process = self.start("agent", AGENT, "agent", &self.agent_flags);
        *self.agent.lock().unwrap() = Some(process);
        self.machine.agent_killed.store(false, Ordering::Relaxed);
    }

    /// Kills and starts the master and the agent, so that they read their ACLs again. Returns once the agent is back.
    pub fn restart(&self) {
        self.kill_agent();
        self.kill_master();
        self.start_master();
        self.start_agent();
        wait_for("the agent to rejoin", || self.query("GET_AGENTS")["agents"][0]["active"] == true);
    }

    /// The agent's host name is `second`, and it listens on port 5052.
    pub fn start_second_agent(&self, flags: &[&str]) -> Process {
        self.start("agent", "127.0.0.1:5052", "second", &[&["--hostname=second"], flags].concat())
    }

    /// SIGKILL.
    pub fn kill_master(&self) {
        self.master.lock().unwrap().take().expect("no local master is running");
    }

    /// SIGKILL. Its executors live on.
    pub fn kill_agent(&self) {
        self.agent.lock().unwrap().take().expect("no local agent is running");
        self.machine.agent_killed.store(true, Ordering::Relaxed);
    }

    /// `address` is [`Self::master`] or [`Self::agent`].
    #[track_caller]
    pub fn add_fault(&self, address: &str, rule: &Value) {
        self.assert_local();
        assert!(self.real.is_none(), "only the local Mesos takes rules for faults");
        http::post_json(address, "/faults", rule).and_then(Reply::ok).unwrap();
    }

    /// Makes the master drop the next `times` scheduler calls of this type. A real master drops none, so the test's
    /// outcome must be the same either way.
    #[track_caller]
    pub fn drop_calls_if_local(&self, kind: &str, times: u32) {
        if self.real.is_none() {
            let rule =
                json!({"peer": "scheduler", "direction": "from", "type": kind, "action": "drop", "times": times});
            self.add_fault(self.address(), &rule);
        }
    }

    #[track_caller]
    pub fn clear_faults(&self, address: &str) {
        self.assert_local();
        http::request(address, "DELETE", "/faults", &[], b"").and_then(Reply::ok).unwrap();
    }

    /// The agent and the master, which run until they are dropped.
    pub(crate) fn into_processes(self) -> [Option<Process>; 2] {
        [self.agent, self.master].map(|process| process.into_inner().unwrap())
    }

    fn start(&self, part: &str, address: &str, folder: &str, flags: &[impl AsRef<OsStr>]) -> Process {
        self.assert_local();
        let mut command = self.machine.command(self.real.map_or_else(|| self.machine.binary(), RealMesos::program));
        command.args(["local", part, "--listen", address]);
        command.arg("--dir").arg(self.machine.dir().join(folder)).args(flags);
        if part == "agent" || self.real.is_some() {
            command.args(["--master", self.master()]);
        }
        // Executors inherit nothing, and one that a test launches by hand must keep to this machine's cgroups too.
        let inherited = json!({"MESOLET_CGROUP_ROOT": self.machine.cgroup_root()});
        let process = self.machine.spawn(command.env("MESOLET_EXECUTOR_ENVIRONMENT_VARIABLES", inherited.to_string()));
        process.wait_until("an answer", || match self.real {
            Some(real) => real.request(address, "/health", None).is_ok(),
            None => http::get(address, "/health").and_then(Reply::ok).is_ok(),
        });
        process
    }

    fn assert_local(&self) {
        assert!(self.machine.host.is_some(), "this needs the local Mesos; use on_both_runtimes!");
    }
}

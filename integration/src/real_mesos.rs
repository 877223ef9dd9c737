//! A client of Apache Mesos, with the credentials that the tests' masters and agents require.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;

use serde_json::Value;

use crate::acls::{Acls, TESTER};
use crate::process::Process;
use crate::real_mesos_profile::Profile;
use crate::settings::search_path;
use crate::wait::wait_for;

/// mesolet's principal on a real master. The local Mesos asks for no principal.
pub const PRINCIPAL: &str = "mesolet";
/// mesolet's principal on a real agent.
pub const READER: &str = "mesolet-reader";
/// Every principal has this secret.
pub const SECRET: &str = "a-secret-of-the-tests";

/// A running ZooKeeper, and the keys and settings of the masters and agents that use it.
pub struct RealMesos {
    pub(crate) folder: PathBuf,
    pub(crate) installation: PathBuf,
    pub(crate) profile: Profile,
    /// The principal of [`Self::request`] and [`Self::call`].
    pub(crate) caller: Mutex<&'static str>,
    pub(crate) _zookeeper: Process,
}

impl RealMesos {
    /// The `zk://` URL of masters that a test starts with [`Self::program`].
    pub fn url(&self) -> &'static str {
        "zk://127.0.0.1:2181/mesos"
    }

    pub fn profile(&self) -> Profile {
        self.profile
    }

    /// The directory that holds `sbin`, `bin` and `libexec`.
    pub fn installation(&self) -> &Path {
        &self.installation
    }

    /// A script that starts Apache Mesos. It takes the arguments of `mesolet local master` or `agent`, from `local` on.
    pub fn program(&self) -> PathBuf {
        self.folder.join("start")
    }

    /// `mesos-execute` as [`TESTER`], with the profile's TLS. It still needs `--master`, `--name` and `--command`.
    ///
    /// Mesos's command executor listens on an ephemeral port, for which [`Profile::Hardened`] kills it unless the agent
    /// has `--container-ports-isolated-range=[1-32767]`. The other profiles ignore that flag.
    pub fn execute(&self) -> Command {
        let mut command = Command::new(self.program());
        command.env_clear().env("PATH", search_path()).current_dir(&self.folder).stdin(Stdio::null());
        command.args(["local", "execute"]);
        if self.profile.authenticates() {
            command.args([format!("--principal={TESTER}"), format!("--secret={SECRET}")]);
        }
        command
    }

    /// The ACLs of every master and agent that starts from now on. Running ones keep theirs until they are restarted.
    #[track_caller]
    pub fn set_acls(&self, acls: &Acls) {
        assert!(self.profile.authenticates(), "ACLs need principals; choose Profile::Hardened");
        mesolet_daemon::atomic_file::write_unsynced(&self.folder.join("acls.json"), acls.text().as_bytes(), 0o644)
            .unwrap();
    }

    /// Makes all of the harness's calls as this principal instead of [`TESTER`], for ACLs that give it no rights.
    /// Agents do not know [`PRINCIPAL`], and masters do not know [`READER`].
    pub fn observe_as(&self, principal: &'static str) {
        *self.caller.lock().unwrap() = principal;
    }

    /// The names and values of the flags that give mesolet its credentials. Empty if the profile needs none.
    pub fn credentials(&self) -> Vec<(&'static str, String)> {
        self.credentials_of(PRINCIPAL, READER)
    }

    /// As [`Self::credentials`], for a test's own framework.
    pub fn tester_credentials(&self) -> Vec<(&'static str, String)> {
        self.credentials_of(TESTER, TESTER)
    }

    fn credentials_of(&self, on_masters: &str, on_agents: &str) -> Vec<(&'static str, String)> {
        let files = [
            ("secret-file", "secret"),
            ("agent-secret-file", "secret"),
            ("ca-file", "ca.crt"),
            ("cert-file", "peer.crt"),
            ("key-file", "peer.key"),
        ];
        let files = files.map(|(flag, file)| (flag, self.folder.join(file).display().to_string()));
        let principals = [("principal", on_masters.to_owned()), ("agent-principal", on_agents.to_owned())];
        files.into_iter().chain(principals).filter(|_| self.profile.authenticates()).collect()
    }

    /// The body of a 2xx answer from `host:port`. With a `call` it is a POST.
    pub fn request(&self, address: &str, path: &str, call: Option<&Value>) -> Result<String, String> {
        self.request_as(self.caller(), address, path, call)
    }

    pub fn request_as(
        &self,
        principal: &str,
        address: &str,
        path: &str,
        call: Option<&Value>,
    ) -> Result<String, String> {
        let mut curl = self.curl(principal, address, path, call);
        let output = curl.args(["-m", "30", "-w", "\n%{http_code}"]).output().expect("cannot run curl");
        let text = String::from_utf8_lossy(&output.stdout);
        match text.rsplit_once('\n') {
            Some((body, status)) if status.starts_with('2') => Ok(body.to_owned()),
            _ => Err(format!("{text} {}", String::from_utf8_lossy(&output.stderr))),
        }
    }

    pub(crate) fn curl(&self, principal: &str, address: &str, path: &str, call: Option<&Value>) -> Command {
        let mut curl = Command::new("curl");
        curl.current_dir(&self.folder).args(["-q", "-sS", "--noproxy", "*"]);
        if self.profile.authenticates() {
            curl.args(["--cacert", "ca.crt", "--cert", "peer.crt", "--key", "peer.key"]);
            curl.args(["--user", &format!("{principal}:{SECRET}")]);
        }
        if let Some(call) = call {
            curl.args(["-H", "Content-Type: application/json", "-H", "Accept: application/json"]);
            curl.args(["--data-binary", &call.to_string()]);
        }
        let scheme = if self.profile.authenticates() { "https" } else { "http" };
        curl.arg(format!("{scheme}://{address}{path}"));
        curl
    }

    /// An operator call, once the master at `host:port` leads or the agent there has recovered; `null` if it has no
    /// result.
    #[track_caller]
    pub fn call(&self, address: &str, call: &Value) -> Value {
        self.call_as(self.caller(), address, call)
    }

    #[track_caller]
    pub fn call_as(&self, principal: &str, address: &str, call: &Value) -> Value {
        let body = wait_for("Mesos to answer", || self.request_as(principal, address, "/api/v1", Some(call)));
        if body.is_empty() { Value::Null } else { serde_json::from_str(&body).unwrap() }
    }

    fn caller(&self) -> &'static str {
        *self.caller.lock().unwrap()
    }
}

//! A client of Apache Mesos, with the credentials that the tests' masters and agents require.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::process::Process;
use crate::wait::wait_for;

/// The principal that a real master accepts. The local Mesos asks for no principal.
pub const PRINCIPAL: &str = "tester";
pub const SECRET: &str = "a-secret-of-the-tests";

/// A running ZooKeeper, and the keys and settings of the masters and agents that use it.
pub struct RealMesos {
    pub(crate) folder: PathBuf,
    /// Whether TLS and authentication are on.
    pub(crate) secure: bool,
    pub(crate) url: String,
    pub(crate) _zookeeper: Process,
}

impl RealMesos {
    /// `zk://...`
    pub fn url(&self) -> &str {
        &self.url
    }

    /// A script that starts Apache Mesos. It takes the arguments of `mesolet local master` or `agent`, from `local` on.
    pub fn program(&self) -> PathBuf {
        self.folder.join("start")
    }

    /// The names and values of the flags that give mesolet its credentials.
    pub fn credentials(&self) -> Vec<(&'static str, String)> {
        let files = [
            ("secret-file", "secret"),
            ("agent-secret-file", "secret"),
            ("ca-file", "ca.crt"),
            ("cert-file", "peer.crt"),
            ("key-file", "peer.key"),
        ];
        let files = files.map(|(flag, file)| (flag, self.folder.join(file).display().to_string()));
        let principals = ["principal", "agent-principal"].map(|flag| (flag, PRINCIPAL.to_owned()));
        files.into_iter().chain(principals).filter(|_| self.secure).collect()
    }

    /// The body of a 2xx answer from `host:port`. With a `call` it is a POST.
    pub fn request(&self, address: &str, path: &str, call: Option<&Value>) -> Result<String, String> {
        let mut curl = self.curl(address, path, call);
        let output = curl.args(["-m", "30", "-w", "\n%{http_code}"]).output().expect("cannot run curl");
        let text = String::from_utf8_lossy(&output.stdout);
        match text.rsplit_once('\n') {
            Some((body, status)) if status.starts_with('2') => Ok(body.to_owned()),
            _ => Err(format!("{text} {}", String::from_utf8_lossy(&output.stderr))),
        }
    }

    pub(crate) fn curl(&self, address: &str, path: &str, call: Option<&Value>) -> Command {
        let mut curl = Command::new("curl");
        curl.current_dir(&self.folder).args(["-q", "-sS", "--noproxy", "*"]);
        if self.secure {
            curl.args(["--cacert", "ca.crt", "--cert", "peer.crt", "--key", "peer.key"]);
            curl.args(["--user", &format!("{PRINCIPAL}:{SECRET}")]);
        }
        if let Some(call) = call {
            curl.args(["-H", "Content-Type: application/json", "-H", "Accept: application/json"]);
            curl.args(["--data-binary", &call.to_string()]);
        }
        let scheme = if self.secure { "https" } else { "http" };
        curl.arg(format!("{scheme}://{address}{path}"));
        curl
    }

    /// An operator call, once the master at `host:port` leads or the agent there has recovered; `null` if it has no
    /// result.
    #[track_caller]
    pub fn call(&self, address: &str, call: &Value) -> Value {
        let body = wait_for("Mesos to answer", || self.request(address, "/api/v1", Some(call)));
        if body.is_empty() { Value::Null } else { serde_json::from_str(&body).unwrap() }
    }
}

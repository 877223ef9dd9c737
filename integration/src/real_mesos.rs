//! Apache Mesos in a machine, from the installation that `MESOLET_TEST_MESOS` names. `real_mesos.sh` has its flags.

use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

use crate::{Machine, NODE_IP, NODE_NAME, Process, wait_for};

/// Whom a real master lets in. The local Mesos asks for no principal.
pub const PRINCIPAL: &str = "tester";
pub const SECRET: &str = "a-secret-of-the-tests";
/// What tests call their agents. With TLS, mesolet dials an agent by its name.
const AGENT_NAMES: [&str; 2] = ["agent", "second"];

/// A ZooKeeper, and the keys and settings of the masters and agents that meet there.
pub struct RealMesos {
    folder: PathBuf,
    secure: bool,
    url: String,
    _zookeeper: Process,
}

pub(crate) fn installation() -> Option<PathBuf> {
    env::var_os("MESOLET_TEST_MESOS").filter(|prefix| !prefix.is_empty()).map(PathBuf::from)
}

impl Machine {
    /// With mutual TLS, authentication and four isolators. From here on, every `mesolet` has its credentials.
    pub fn real_mesos(&self) -> &RealMesos {
        self.real_mesos_at("127.0.0.1", true)
    }

    /// With plain HTTP, no authentication, and only the cgroup isolators. Call it before [`Self::start_mesos`].
    pub fn open_real_mesos(&self) -> &RealMesos {
        self.real_mesos_at("127.0.0.1", false)
    }

    /// `address` is this machine's, as masters and agents see it.
    pub(crate) fn real_mesos_at(&self, address: &str, secure: bool) -> &RealMesos {
        self.real_mesos.get_or_init(|| {
            let prefix = installation().expect("set MESOLET_TEST_MESOS to where Apache Mesos is installed");
            let prefix = prefix.join("sbin/mesos-agent").is_file().then_some(prefix);
            let prefix = prefix.expect("MESOLET_TEST_MESOS has no sbin/mesos-agent");
            assert!(self.host.is_some(), "real Mesos needs a machine with a network of its own");
            let mut java = self.command("java");
            java.args(["-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "-XX:+UseSerialGC", "-Xshare:auto"]);
            java.args(["-cp", "/usr/share/java/zookeeper.jar", "-Dzookeeper.admin.enableServer=false"]);
            // A tick of 2 s allows the session timeout that Mesos asks for.
            java.args(["org.apache.zookeeper.server.ZooKeeperServerMain", "2181", "/var/lib/zookeeper", "2000"]);
            let zookeeper = self.spawn(java);

            let (url, folder) = (format!("zk://{address}:2181/mesos"), self.dir().join("real-mesos"));
            let (root, on) = (self.cgroup_root(), if secure { "true" } else { "" });
            self.write(
                "real-mesos/settings",
                format!("prefix=$here/prefix secure={on} zookeeper={url} cgroup_root={root}"),
            );
            symlink(prefix, folder.join("prefix")).unwrap();
            // Written by another process: a fork on another thread would make it "text file busy".
            let script = self.write("real-mesos/start.sh", include_str!("real_mesos.sh"));
            self.output(self.command("install").arg(script).arg(folder.join("start"))).success();
            write_keys(&folder);
            let mut hosts = fs::File::options().append(true).open(self.dir().join("hosts")).unwrap();
            writeln!(hosts, "127.0.0.1 {}", AGENT_NAMES.join(" ")).unwrap();
            zookeeper.wait_until("an answer", || std::net::TcpStream::connect("127.0.0.1:2181").is_ok());
            RealMesos { folder, secure, url, _zookeeper: zookeeper }
        })
    }
}

impl RealMesos {
    /// `zk://...`
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Takes the arguments of `mesolet local master` or `agent`, from `local` on.
    pub fn program(&self) -> PathBuf {
        self.folder.join("start")
    }

    /// The names and values of the flags with which mesolet is let in.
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

    /// An operator call, once the master at `host:port` leads or the agent there has recovered; `null` if it has no result.
    #[track_caller]
    pub fn call(&self, address: &str, call: &Value) -> Value {
        let body = wait_for("Mesos to answer", || self.request(address, "/api/v1", Some(call)));
        if body.is_empty() { Value::Null } else { serde_json::from_str(&body).unwrap() }
    }
}

/// One certificate serves every program, at every address of a machine and of a small cluster.
fn write_keys(folder: &Path) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let own = ["localhost", "127.0.0.1", NODE_NAME, NODE_IP].into_iter().chain(AGENT_NAMES).map(str::to_owned);
    let hosts = (1..=9).flat_map(|number| [format!("agent-{number}"), format!("10.201.0.{number}")]);
    let key = KeyPair::generate().unwrap();
    let peer = CertificateParams::new(Vec::from_iter(hosts.chain(own))).unwrap().signed_by(&key, &authority).unwrap();
    let credential = json!({"principal": PRINCIPAL, "secret": SECRET});
    for (name, text) in [
        ("ca.crt", authority.pem()),
        ("peer.crt", peer.pem()),
        ("peer.key", key.serialize_pem()),
        ("secret", SECRET.to_owned()),
        ("credentials.json", json!({"credentials": [&credential]}).to_string()),
        ("credential.json", credential.to_string()),
    ] {
        fs::write(folder.join(name), text).unwrap();
    }
}

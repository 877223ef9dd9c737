//! Prepares a machine for the Apache Mesos that `MESOLET_TEST_MESOS` names: ZooKeeper, keys, and `real_mesos.sh`.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;

use crate::machine::Machine;
use crate::namespaces::{NODE_IP, NODE_NAME};
use crate::real_mesos::{PRINCIPAL, RealMesos, SECRET};
use crate::settings::mesos_installation;

/// The host names of the tests' agents. With TLS, mesolet dials an agent by its name.
const AGENT_NAMES: [&str; 2] = ["agent", "second"];

impl Machine {
    /// Sets up Apache Mesos with mutual TLS, authentication and four isolators. From here on, every `mesolet` has its
    /// credentials.
    pub fn real_mesos(&self) -> &RealMesos {
        self.real_mesos_at("127.0.0.1", true)
    }

    /// Sets up Apache Mesos with plain HTTP, no authentication, and only the cgroup isolators. Call it before
    /// [`Self::start_mesos`].
    pub fn open_real_mesos(&self) -> &RealMesos {
        self.real_mesos_at("127.0.0.1", false)
    }

    /// `address` is this machine's, as masters and agents see it.
    pub(crate) fn real_mesos_at(&self, address: &str, secure: bool) -> &RealMesos {
        self.real_mesos.get_or_init(|| {
            let prefix = mesos_installation().expect("set MESOLET_TEST_MESOS to where Apache Mesos is installed");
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

//! Prepares a machine for the Apache Mesos that `MESOLET_TEST_MESOS` names: ZooKeeper, keys, and `real_mesos.sh`.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;

use crate::acls::Acls;
use crate::acls::TESTER;
use crate::machine::Machine;
use crate::namespaces::{NODE_IP, NODE_NAME};
use crate::real_mesos::{PRINCIPAL, READER, RealMesos, SECRET};
use crate::real_mesos_profile::Profile;
use crate::settings::{mesos_installation, mesos_profile};

/// The host names of the tests' agents. With TLS, mesolet dials an agent by its name.
const AGENT_NAMES: [&str; 2] = ["agent", "second"];
/// The principal with which an agent registers.
const AGENT_PRINCIPAL: &str = "mesos-agent";

impl Machine {
    /// The machine's Apache Mesos. Unless the test has chosen a profile, it has that of `MESOLET_TEST_MESOS_PROFILE`.
    /// From here on, every `mesolet` has its credentials.
    pub fn real_mesos(&self) -> &RealMesos {
        self.real_mesos.get_or_init(|| self.set_up_real_mesos(mesos_profile()))
    }

    /// Chooses the profile, whatever the environment says. Call it before [`Self::start_mesos`] or
    /// [`Self::start_cluster`].
    #[track_caller]
    pub fn real_mesos_with(&self, profile: Profile) -> &RealMesos {
        let real = self.real_mesos.get_or_init(|| self.set_up_real_mesos(profile));
        assert_eq!(real.profile, profile, "this machine's Mesos is already set up");
        real
    }

    /// Chooses [`Profile::Open`].
    #[track_caller]
    pub fn open_real_mesos(&self) -> &RealMesos {
        self.real_mesos_with(Profile::Open)
    }

    /// Sets where masters and agents find ZooKeeper, unless their `--master` says.
    pub(crate) fn set_zookeeper_url(&self, url: &str) {
        self.write("real-mesos/zookeeper", url);
    }

    fn set_up_real_mesos(&self, profile: Profile) -> RealMesos {
        let installation = mesos_installation().expect("set MESOLET_TEST_MESOS to where Apache Mesos is installed");
        assert!(installation.join("sbin/mesos-agent").is_file(), "MESOLET_TEST_MESOS has no sbin/mesos-agent");
        assert!(self.host.is_some(), "real Mesos needs a machine with a network of its own");
        let mut java = self.command("java");
        java.args(["-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "-XX:+UseSerialGC", "-Xshare:auto"]);
        java.args(["-cp", "/usr/share/java/zookeeper.jar", "-Dzookeeper.admin.enableServer=false"]);
        // A tick of 2 s allows the session timeout that Mesos asks for.
        java.args(["org.apache.zookeeper.server.ZooKeeperServerMain", "2181", "/var/lib/zookeeper", "2000"]);
        let zookeeper = self.spawn(java);

        let (folder, name, root) = (self.dir().join("real-mesos"), profile.name(), self.cgroup_root());
        self.write("real-mesos/settings", format!("prefix=$here/prefix profile={name} cgroup_root={root}"));
        symlink(&installation, folder.join("prefix")).unwrap();
        // Written by another process: a fork on another thread would make it "text file busy".
        let script = self.write("real-mesos/start.sh", include_str!("real_mesos.sh"));
        self.output(self.command("install").arg(script).arg(folder.join("start"))).success();
        write_keys(&folder);
        let mut hosts = fs::File::options().append(true).open(self.dir().join("hosts")).unwrap();
        writeln!(hosts, "127.0.0.1 {}", AGENT_NAMES.join(" ")).unwrap();
        zookeeper.wait_until("an answer", || std::net::TcpStream::connect("127.0.0.1:2181").is_ok());

        let real = RealMesos { folder, installation, profile, caller: TESTER.into(), _zookeeper: zookeeper };
        self.set_zookeeper_url(real.url());
        if profile == Profile::Hardened {
            real.set_acls(&Acls::shipped().with_tester());
        }
        real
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
    let credential = |principal| json!({"principal": principal, "secret": SECRET});
    for (name, text) in [
        ("ca.crt", authority.pem()),
        ("peer.crt", peer.pem()),
        ("peer.key", key.serialize_pem()),
        ("secret", SECRET.to_owned()),
        (
            "master-users.json",
            json!({"credentials": ([PRINCIPAL, AGENT_PRINCIPAL, TESTER].map(credential))}).to_string(),
        ),
        ("agent-users.json", json!({"credentials": ([READER, TESTER].map(credential))}).to_string()),
        ("agent.json", credential(AGENT_PRINCIPAL).to_string()),
        ("tester.json", credential(TESTER).to_string()),
    ] {
        fs::write(folder.join(name), text).unwrap();
    }
}

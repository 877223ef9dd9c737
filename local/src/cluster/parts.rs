//! Each host's mounts, and each part's command line and configuration files.
//!
//! Only root, the cluster's owner and its own parts may use the cluster. The master, the agents and the scheduler
//! identify a client by the user who owns its socket. The owner's sockets are in this machine's network namespace, so
//! that namespace is mounted in each host. An agent shares its IP address with its pods, so it authenticates to the
//! master with a secret instead.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use mesolet_controlplane::{ControlPlane, DNS_USER, SCHEDULER_USER};
use mesolet_daemon::atomic_file;
use serde_json::json;

use super::host::{BootConfig, ClusterHost, MACHINE_NETNS_FILE, Part};
use super::spec::{AgentRuntime, CONTROL, ClusterSpec, part_matches};
use super::{LocalCluster, network, programs};
use crate::Error;

const LOG_VARIABLES: [&str; 2] = ["MESOLET_LOG_LEVEL", "RUST_BACKTRACE"];
const PROXY_VARIABLES: [&str; 6] = ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"];
pub(super) const USERS_VARIABLE: &str = "MESOLET_LISTEN_USERS";
pub(super) const JOIN_SECRET_FILE: &str = "pki/join-secret";

/// The user who ran `sudo`, or else root.
pub(super) fn owner() -> u32 {
    env::var("SUDO_UID").ok().and_then(|user| user.parse().ok()).unwrap_or(0)
}

/// Finds every program that the cluster needs. Returns their directories, both as found and with links resolved.
pub(super) fn check_installed(spec: &ClusterSpec) -> Result<Vec<PathBuf>, Error> {
    let mut needed = vec!["etcd", "kube-apiserver", "kube-controller-manager", "kube-proxy", "coredns", "nsenter"];
    if spec.master.is_none() {
        programs::cni_plugins()?;
        let runtime = spec.runtime.unwrap_or(AgentRuntime::Docker);
        needed.extend(["ip", "iptables", "nft", runtime.names().daemon, runtime.names().client]);
    }
    let files = needed.into_iter().map(programs::find).collect::<Result<Vec<_>, _>>()?;
    let both = files.into_iter().flat_map(|file| [file.canonicalize().ok(), Some(file)]).flatten();
    Ok(both.filter_map(|file| Some(file.parent()?.to_owned())).collect())
}

pub(super) struct PartBuilder<'a> {
    pub(super) cluster: &'a LocalCluster,
    pub(super) spec: &'a ClusterSpec,
}

impl PartBuilder<'_> {
    /// Writes the hosts' `/etc/hosts` and `/etc/resolv.conf`. They are overwritten in place, since running hosts have
    /// them mounted.
    pub(super) fn write_name_files(&self) -> Result<(), Error> {
        let mut hosts = "127.0.0.1 localhost\n::1 localhost\n".to_owned();
        for (index, name) in self.spec.hosts().iter().enumerate() {
            hosts += &format!("{} {name}\n", self.spec.address_of(index));
        }
        // Nothing listens on 127.0.0.1, so with no real server a lookup fails at once.
        let resolv_conf = network::resolv_conf(self.spec).unwrap_or_else(|| "nameserver 127.0.0.1\n".to_owned());
        let dir = self.cluster.dir.join("hosts");
        fs::create_dir_all(&dir).map_err(Error::at(&dir))?;
        for (file, text) in [(dir.join("hosts"), hosts), (dir.join("resolv.conf"), resolv_conf)] {
            fs::write(&file, text).map_err(Error::at(&file))?;
        }
        Ok(())
    }

    pub(super) fn boot_config(&self, host: &ClusterHost) -> Result<BootConfig, Error> {
        if self.spec.master.is_some() {
            return Ok(BootConfig::default());
        }
        let dir = self.cluster.dir.join("hosts");
        let binds = ["hosts", "resolv.conf"].map(|file| (dir.join(file), Path::new("/etc").join(file))).into();
        let mut boot = BootConfig { name: Some(host.name.clone()), binds, ..BootConfig::default() };
        if host.name != CONTROL {
            for own in ["var/lib", "var/log"] {
                let source = host.dir.join(own);
                fs::create_dir_all(&source).map_err(Error::at(&source))?;
                boot.binds.push((source, Path::new("/").join(own)));
            }
            boot.own_run = true;
            boot.kept = [self.cluster.dir.clone()].into_iter().chain(check_installed(self.spec)?).collect();
        }
        Ok(boot)
    }

    /// A flag from `--arg` replaces a built-in flag of the same name.
    fn part(&self, host: &ClusterHost, name: &str, program: PathBuf, mut args: Vec<String>) -> Part {
        let extra = self.spec.args.iter().filter(|it| part_matches(&it.part, &host.name, name));
        let extra = Vec::from_iter(extra.map(|it| it.flag.clone()));
        args.retain(|ours| extra.iter().all(|theirs| theirs.split('=').next() != ours.split('=').next()));
        args.extend(extra);
        let mut environment = inherited_environment(&LOG_VARIABLES);
        if ["master", "agent", "scheduler"].contains(&name) {
            // The access settings are environment variables, so that a `--mesos-program` can ignore them.
            let mut set = |variable: &str, value| environment.insert(variable.to_owned(), value);
            set(USERS_VARIABLE, owner().to_string());
            if self.spec.master.is_none() {
                set("MESOLET_LISTEN_NETNS", host.dir.join(MACHINE_NETNS_FILE).display().to_string());
            }
            if name != "scheduler" {
                set("MESOLET_JOIN_SECRET_FILE", self.cluster.dir.join(JOIN_SECRET_FILE).display().to_string());
            }
        }
        Part { program, args, environment, stale: Vec::new(), stopped: false }
    }

    /// A part that runs the installed program of the same name.
    pub(super) fn installed(&self, host: &ClusterHost, name: &'static str, args: Vec<String>) -> Result<Part, Error> {
        Ok(self.part(host, name, programs::find(name)?, args))
    }

    pub(super) fn dns(&self, host: &ClusterHost, plane: &ControlPlane) -> Result<Part, Error> {
        plane.write_kubeconfig(&host.dir.join("coredns.conf"), DNS_USER, None)?;
        let (ports, upstream) = (self.spec.ports, network::resolv_conf(self.spec).map(|_| "../resolv.conf"));
        let corefile = plane.corefile(self.spec.control_port(ports.dns), ports.dns_readiness, "coredns.conf", upstream);
        write(&host.dir.join("Corefile"), &corefile)?;
        self.installed(host, "coredns", vec!["-conf=Corefile".to_owned()])
    }

    pub(super) fn master(&self, host: &ClusterHost) -> Part {
        let args = ["local", "master", "--dir=master", "--allocation-interval=100ms"].map(str::to_owned);
        let args = args.into_iter().chain([format!("--listen={}", self.spec.master_address())]).collect();
        self.part(host, "master", self.mesos_program(), args)
    }

    fn mesos_program(&self) -> PathBuf {
        self.spec.mesos_program.clone().unwrap_or_else(|| self.cluster.binary())
    }

    pub(super) fn scheduler(&self, host: &ClusterHost, plane: &ControlPlane) -> Result<Part, Error> {
        let (spec, kubeconfig) = (self.spec, host.dir.join("scheduler.conf"));
        plane.write_kubeconfig(&kubeconfig, SCHEDULER_USER, None)?;
        let mut args = vec![
            "scheduler".to_owned(),
            format!("--master={}", spec.master_address()),
            format!("--kubeconfig={}", kubeconfig.display()),
            format!("--listen={}", spec.scheduler_address()),
        ];
        args.extend(plane.scheduler_args());
        args.extend(spec.runtime.map(|runtime| format!("--runtime={}", runtime.names().flag)));
        if spec.master.is_none() {
            args.extend([
                format!("--executor-path={}", self.cluster.binary().display()),
                format!("--proxy-path={}", programs::find("kube-proxy")?.display()),
                // The default, /etc/cni/net.d, is shared with this machine.
                "--cni-conf-dir=/var/lib/cni/net.d".to_owned(),
                "--install-control-plane-routes".to_owned(),
                "--mesos-ui=none".to_owned(),
            ]);
            if spec.runtime == Some(AgentRuntime::Docker) {
                args.push(format!("--cni-bin-dir={}", programs::cni_plugins()?));
            }
        } else if !spec.cgroup_root.is_empty() {
            args.push(format!("--cgroup-root={}", spec.cgroup_root));
        }
        Ok(self.part(host, "scheduler", self.cluster.binary(), args))
    }

    pub(super) fn agent(&self, host: &ClusterHost, index: usize) -> Part {
        let mut for_executors = inherited_environment(&LOG_VARIABLES);
        for_executors.insert("MESOLET_CGROUP_ROOT".to_owned(), self.spec.cgroup_of(&host.name));
        let args = vec![
            "local".to_owned(),
            "agent".to_owned(),
            format!("--dir={}", host.dir.join("agent").display()),
            format!("--master={}", self.spec.master_address()),
            format!("--listen={}:5051", self.spec.address_of(index)),
            format!("--executor-environment-variables={}", json!(for_executors)),
        ];
        self.part(host, "agent", self.mesos_program(), args)
    }

    pub(super) fn daemon(&self, host: &ClusterHost, runtime: AgentRuntime) -> Result<Part, Error> {
        let networks = host.dir.join("var/lib/cni/net.d");
        fs::create_dir_all(&networks).map_err(Error::at(&networks))?;
        let mut part = match runtime {
            AgentRuntime::Docker => {
                let settings = json!({
                    "cgroup-parent": format!("{}/docker", self.spec.cgroup_of(&host.name)),
                    // A host cannot reach this machine's systemd.
                    "exec-opts": ["native.cgroupdriver=cgroupfs"],
                    "live-restore": true,
                    "log-level": "warn",
                });
                write(&host.dir.join("dockerd.json"), &format!("{settings:#}\n"))?;
                let stale = ["/run/docker.pid", "/run/docker/containerd/containerd.pid"].map(PathBuf::from).into();
                Part { stale, ..self.installed(host, "dockerd", vec!["--config-file=dockerd.json".to_owned()])? }
            }
            AgentRuntime::Cri => {
                use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, statfs};
                if statfs(&host.dir).is_ok_and(|it| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC) {
                    let text = "containerd cannot keep images on an overlay file system; choose a directory on a disk";
                    return Err(Error::flag("dir", text));
                }
                let settings = format!(
                    "version = 2\ndebug.level = \"warn\"\n\
                     plugins.\"io.containerd.internal.v1.opt\".path = \"/var/lib/containerd/opt\"\n\
                     [plugins.\"io.containerd.grpc.v1.cri\"]\nrestrict_oom_score_adj = true\n\
                     cni = {{ bin_dir = \"{}\", conf_dir = \"/var/lib/cni/net.d\" }}\n",
                    programs::cni_plugins()?,
                );
                write(&host.dir.join("containerd.toml"), &settings)?;
                self.installed(host, "containerd", vec!["--config=containerd.toml".to_owned()])?
            }
        };
        part.environment.extend(inherited_environment(&PROXY_VARIABLES));
        Ok(part)
    }
}

/// The named variables of this process, and a `PATH`. No others are passed on, since a part reads `MESOLET_*` as flags.
fn inherited_environment(names: &[&str]) -> BTreeMap<String, String> {
    let variables = names.iter().filter_map(|&name| Some((name.to_owned(), env::var(name).ok()?)));
    variables.chain([("PATH".to_owned(), programs::search_path())]).collect()
}

fn write(path: &Path, text: &str) -> Result<(), Error> {
    atomic_file::write_unsynced(path, text.as_bytes(), 0o644).map_err(Error::Write)
}

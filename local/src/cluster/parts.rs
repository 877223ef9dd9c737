//! What each host mounts and runs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use mesolet_daemon::atomic_file;
use serde_json::json;

use super::host::{Boot, Host, Part};
use super::plan::{CONTROL, Plan, Runtime};
use super::{ControlPlane, LocalCluster, network, tools};
use crate::Error;

pub(super) const DNS_SERVICE: &str = "10.96.0.10";
pub(super) const DNS_USER: &str = "coredns";
const SCHEDULER_USER: &str = "mesolet-scheduler";

impl Runtime {
    pub(super) fn daemon(self) -> &'static str {
        match self {
            Self::Docker => "dockerd",
            Self::Cri => "containerd",
        }
    }

    pub(super) fn socket(self) -> &'static str {
        match self {
            Self::Docker => "/run/docker.sock",
            Self::Cri => "/run/containerd/containerd.sock",
        }
    }
}

/// The names of the parts of a host.
pub(super) fn names(plan: &Plan, host: &str) -> Vec<&'static str> {
    if host != CONTROL {
        return plan.runtime.map(Runtime::daemon).into_iter().chain(["agent"]).collect();
    }
    let master = plan.master.is_none().then_some("master");
    ["etcd", "kube-apiserver", "kube-controller-manager", "coredns"]
        .into_iter()
        .chain(master)
        .chain(["scheduler"])
        .collect()
}

/// `NAME` means that part on every host.
pub(super) fn is_meant(written: &str, host: &str, name: &str) -> bool {
    written.split_once('/').map_or(written == name, |both| both == (host, name))
}

pub(super) fn check_name(plan: &Plan, written: &str) -> Result<(), Error> {
    let hosts = plan.hosts();
    let all = || hosts.iter().flat_map(|host| names(plan, host).into_iter().map(move |name| (host, name)));
    if all().any(|(host, name)| is_meant(written, host, name)) {
        return Ok(());
    }
    let known = Vec::from_iter(all().map(|(host, name)| format!("{host}/{name}"))).join(", ");
    Err(Error::Unknown { kind: "part", name: written.to_owned(), known })
}

/// Finds every program before anything is started, and returns the directories that they really are in.
pub(super) fn check_installed(plan: &Plan) -> Result<Vec<PathBuf>, Error> {
    let mut needed = vec!["etcd", "kube-apiserver", "kube-controller-manager", "kube-proxy", "coredns", "nsenter"];
    if plan.master.is_none() {
        tools::cni_plugins()?;
        needed.extend(["ip", "iptables"]);
        needed.extend(if plan.runtime == Some(Runtime::Cri) { ["containerd", "ctr"] } else { ["dockerd", "docker"] });
    }
    let files = needed.into_iter().map(tools::find).collect::<Result<Vec<_>, _>>()?;
    let both = files.into_iter().flat_map(|file| [file.canonicalize().ok(), Some(file)]).flatten();
    Ok(both.filter_map(|file| Some(file.parent()?.to_owned())).collect())
}

pub(super) struct Parts<'a> {
    pub(super) cluster: &'a LocalCluster,
    pub(super) plan: &'a Plan,
}

impl Parts<'_> {
    /// In place, since running hosts have the files mounted.
    pub(super) fn write_names(&self) -> Result<(), Error> {
        let mut hosts = "127.0.0.1 localhost\n::1 localhost\n".to_owned();
        for (place, name) in self.plan.hosts().iter().enumerate() {
            hosts += &format!("{} {name}\n", self.plan.address_of(place));
        }
        // Nothing listens there, so a lookup fails at once.
        let resolver = network::resolver(self.plan).unwrap_or_else(|| "nameserver 127.0.0.1\n".to_owned());
        let dir = self.cluster.dir.join("hosts");
        fs::create_dir_all(&dir).map_err(Error::at(&dir))?;
        for (file, text) in [(dir.join("hosts"), hosts), (dir.join("resolv.conf"), resolver)] {
            fs::write(&file, text).map_err(Error::at(&file))?;
        }
        Ok(())
    }

    pub(super) fn boot(&self, host: &Host) -> Result<Boot, Error> {
        if self.plan.master.is_some() {
            return Ok(Boot::default());
        }
        let names =
            ["hosts", "resolv.conf"].map(|it| (self.cluster.dir.join("hosts").join(it), Path::new("/etc").join(it)));
        let mut boot = Boot { name: Some(host.name.clone()), binds: names.into(), ..Boot::default() };
        if host.name != CONTROL {
            for own in ["var/lib", "var/log"] {
                let source = host.dir.join(own);
                fs::create_dir_all(&source).map_err(Error::at(&source))?;
                boot.binds.push((source, Path::new("/").join(own)));
            }
            boot.own_run = true;
            boot.kept = [self.cluster.dir.clone()].into_iter().chain(check_installed(self.plan)?).collect();
        }
        Ok(boot)
    }

    /// A flag from `--arg` takes the place of ours with the same name.
    fn part(&self, host: &Host, name: &str, program: PathBuf, mut args: Vec<String>) -> Part {
        let extra = self.plan.args.iter().filter(|it| is_meant(&it.part, &host.name, name)).map(|it| it.flag.clone());
        let extra = Vec::from_iter(extra);
        args.retain(|ours| extra.iter().all(|theirs| theirs.split('=').next() != ours.split('=').next()));
        args.extend(extra);
        let mut environment = passed_on(&["MESOLET_LOG_LEVEL", "RUST_BACKTRACE"]);
        if ["master", "agent", "scheduler"].contains(&name) {
            environment.extend(self.cluster.access_variables(self.plan, host, name));
        }
        Part { program, args, environment, stale: Vec::new(), stopped: false }
    }

    pub(super) fn upstream(&self, host: &Host, name: &'static str, args: Vec<String>) -> Result<Part, Error> {
        Ok(self.part(host, name, tools::find(name)?, args))
    }

    pub(super) fn dns(&self, host: &Host, plane: &ControlPlane) -> Result<Part, Error> {
        plane.write_kubeconfig(&host.dir.join("coredns.conf"), DNS_USER, None)?;
        let (address, ports) = (self.plan.control_address(), self.plan.ports);
        let forwards = network::resolver(self.plan).is_some();
        let forward = if forwards { "forward . ../resolv.conf" } else { "" };
        let fallthrough = if forwards { "fallthrough in-addr.arpa ip6.arpa" } else { "" };
        let text = format!(
            ".:{} {{\n bind {address}\n errors\n ready {address}:{}\n \
             kubernetes cluster.local in-addr.arpa ip6.arpa {{\n  kubeconfig coredns.conf mesolet-local\n  \
             pods insecure\n  {fallthrough}\n }}\n {forward}\n}}\n",
            ports.dns, ports.dns_readiness,
        );
        write(&host.dir.join("Corefile"), &text)?;
        self.upstream(host, "coredns", vec!["-conf=Corefile".to_owned()])
    }

    pub(super) fn master(&self, host: &Host) -> Part {
        let args = ["local", "master", "--dir=master", "--allocation-interval=100ms"].map(str::to_owned);
        let args = args.into_iter().chain([format!("--listen={}", self.plan.master_address())]).collect();
        self.part(host, "master", self.mesos_program(), args)
    }

    fn mesos_program(&self) -> PathBuf {
        self.plan.mesos_program.clone().unwrap_or_else(|| self.cluster.binary())
    }

    pub(super) fn scheduler(&self, host: &Host, plane: &ControlPlane) -> Result<Part, Error> {
        let (plan, kubeconfig) = (self.plan, host.dir.join("scheduler.conf"));
        plane.write_kubeconfig(&kubeconfig, SCHEDULER_USER, None)?;
        let mut args = vec![
            "scheduler".to_owned(),
            format!("--master={}", plan.master_address()),
            format!("--kubeconfig={}", kubeconfig.display()),
            format!("--listen={}", plan.scheduler_address()),
            format!("--cluster-dns={DNS_SERVICE}"),
            "--leader-elect=false".to_owned(),
            "--cluster-domain=cluster.local".to_owned(),
        ];
        args.extend(plan.runtime.map(|it| format!("--runtime={}", if it == Runtime::Cri { "cri" } else { "docker" })));
        if plan.master.is_none() {
            args.extend([
                format!("--executor-path={}", self.cluster.binary().display()),
                format!("--proxy-path={}", tools::find("kube-proxy")?.display()),
                // Not /etc/cni/net.d, which is this machine's.
                "--cni-conf-dir=/var/lib/cni/net.d".to_owned(),
                "--install-control-plane-routes".to_owned(),
                "--unmanaged-ports=all".to_owned(),
                "--mesos-ui=none".to_owned(),
            ]);
            if plan.runtime == Some(Runtime::Docker) {
                args.push(format!("--cni-bin-dir={}", tools::cni_plugins()?));
            }
        } else if !plan.cgroup_root.is_empty() {
            args.push(format!("--cgroup-root={}", plan.cgroup_root));
        }
        Ok(self.part(host, "scheduler", self.cluster.binary(), args))
    }

    pub(super) fn agent(&self, host: &Host, place: usize) -> Part {
        let mut for_executors = passed_on(&["MESOLET_LOG_LEVEL", "RUST_BACKTRACE"]);
        for_executors.insert("MESOLET_CGROUP_ROOT".to_owned(), self.plan.cgroup_of(&host.name));
        let args = vec![
            "local".to_owned(),
            "agent".to_owned(),
            format!("--dir={}", host.dir.join("agent").display()),
            format!("--master={}", self.plan.master_address()),
            format!("--listen={}:5051", self.plan.address_of(place)),
            format!("--executor-environment-variables={}", json!(for_executors)),
        ];
        self.part(host, "agent", self.mesos_program(), args)
    }

    pub(super) fn daemon(&self, host: &Host, runtime: Runtime) -> Result<Part, Error> {
        let networks = host.dir.join("var/lib/cni/net.d");
        fs::create_dir_all(&networks).map_err(Error::at(&networks))?;
        let mut part = match runtime {
            Runtime::Docker => {
                let settings = json!({
                    "cgroup-parent": format!("{}/docker", self.plan.cgroup_of(&host.name)),
                    // This machine's systemd is out of a host's sight.
                    "exec-opts": ["native.cgroupdriver=cgroupfs"],
                    "live-restore": true,
                    "log-level": "warn",
                });
                write(&host.dir.join("dockerd.json"), &format!("{settings:#}\n"))?;
                let stale = ["/run/docker.pid", "/run/docker/containerd/containerd.pid"].map(PathBuf::from).into();
                Part { stale, ..self.upstream(host, "dockerd", vec!["--config-file=dockerd.json".to_owned()])? }
            }
            Runtime::Cri => {
                use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, statfs};
                let nested = statfs(&host.dir).is_ok_and(|it| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
                let settings = format!(
                    "version = 2\ndebug.level = \"warn\"\n\
                     plugins.\"io.containerd.internal.v1.opt\".path = \"/var/lib/containerd/opt\"\n\
                     [plugins.\"io.containerd.grpc.v1.cri\"]\nrestrict_oom_score_adj = true\n\
                     cni = {{ bin_dir = \"{}\", conf_dir = \"/var/lib/cni/net.d\" }}\n",
                    tools::cni_plugins()?,
                );
                if nested {
                    let cause = "containerd cannot keep images on an overlay file system; choose a directory on a disk";
                    return Err(Error::Setting { flag: "dir", cause: cause.to_owned() });
                }
                write(&host.dir.join("containerd.toml"), &settings)?;
                self.upstream(host, "containerd", vec!["--config=containerd.toml".to_owned()])?
            }
        };
        part.environment.extend(passed_on(&[
            "HTTP_PROXY",
            "HTTPS_PROXY",
            "NO_PROXY",
            "http_proxy",
            "https_proxy",
            "no_proxy",
        ]));
        Ok(part)
    }
}

/// These of this process's variables, and a `PATH`. Any other `MESOLET_*` would be taken for a flag.
fn passed_on(names: &[&str]) -> BTreeMap<String, String> {
    let variables = names.iter().filter_map(|&name| Some((name.to_owned(), env::var(name).ok()?)));
    variables.chain([("PATH".to_owned(), tools::search_path())]).collect()
}

fn write(path: &Path, text: &str) -> Result<(), Error> {
    atomic_file::write_unsynced(path, text.as_bytes(), 0o644).map_err(Error::Write)
}

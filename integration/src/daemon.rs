//! Starts a machine's dockerd or containerd on its default socket, and kills, freezes or restarts it.

use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::machine::Machine;
use crate::process::Process;
use crate::runtime::{CONTAINERD_SOCKET, DOCKER_SOCKET, FOREIGN_CGROUP, Runtime};
use crate::settings::{external_master, uses_systemd};
use crate::{http, image, system};

impl Machine {
    /// A machine with namespaces of its own, its own daemon and the test image.
    pub fn start(runtime: Runtime) -> Self {
        let mut machine = Self::without_runtime();
        machine.runtime = Some(runtime);
        machine.start_daemon();
        machine.load_image(image::archive());
        machine.initial_mounts = system::mount_points();
        machine
    }

    /// A machine on the host, with the Mesos that `MESOLET_TEST_MASTER` names, if it is set; else a Docker machine.
    pub fn for_any_mesos() -> Self {
        match external_master() {
            None => Self::start(Runtime::Docker),
            master => {
                let mut machine = Self::on_host();
                machine.master = master;
                machine
            }
        }
    }

    /// Returns when the daemon answers. Containers outlive the daemon on both runtimes.
    pub fn start_daemon(&self) {
        assert!(self.host.is_some(), "tests must not stop or start the host's Docker; use on_both_runtimes!");
        let daemon = match self.runtime() {
            Runtime::Docker => self.start_dockerd(),
            Runtime::Cri => self.start_containerd(),
        };
        *self.daemon.lock().unwrap() = Some(daemon);
    }

    pub fn kill_daemon(&self) {
        self.signal_daemon(Signal::SIGKILL);
        let daemon = self.daemon.lock().unwrap().take();
        daemon.unwrap().wait();
    }

    pub fn restart_daemon(&self) {
        self.kill_daemon();
        self.start_daemon();
    }

    /// SIGSTOP: the daemon still accepts connections, but answers none.
    pub fn freeze_daemon(&self) {
        self.signal_daemon(Signal::SIGSTOP);
    }

    pub fn thaw_daemon(&self) {
        self.signal_daemon(Signal::SIGCONT);
    }

    fn signal_daemon(&self, signal: Signal) {
        self.daemon.lock().unwrap().as_ref().expect("this machine has no daemon of its own running").signal(signal);
    }

    /// `ctr`, in the namespace that CRI uses.
    pub fn ctr(&self, args: &[&str]) -> Command {
        let mut command = self.command("ctr");
        command.args(["--namespace", "k8s.io"]).args(args);
        command
    }

    fn load_image(&self, archive: &[u8]) {
        match self.runtime() {
            Runtime::Docker => {
                let reply = http::request(DOCKER_SOCKET, "POST", "/images/load?quiet=1", &[], archive).unwrap();
                assert!(reply.text().contains("Loaded image"), "Docker did not load the image: {}", reply.text());
            }
            Runtime::Cri => {
                let archive = File::open(self.write("daemon/image.tar", archive)).unwrap();
                self.output(self.ctr(&["images", "import", "-"]).stdin(archive)).success();
            }
        }
    }

    fn start_dockerd(&self) -> Process {
        // A killed daemon leaves these PID files, and the next one would conclude that it is still running.
        for stale in ["/run/docker.pid", "/run/docker/containerd/containerd.pid"] {
            let _ = fs::remove_file(stale);
        }
        let (driver, parent) = match self.cgroup_root()[1..].strip_suffix(".slice") {
            Some(slice) => ("systemd", format!("{slice}-{FOREIGN_CGROUP}.slice")),
            None => ("cgroupfs", format!("{}/{FOREIGN_CGROUP}", self.cgroup_root())),
        };
        let settings = json!({
            "cgroup-parent": parent,
            "exec-opts": [format!("native.cgroupdriver={driver}")],
            "live-restore": true,
            "log-level": "warn",
        });
        let file = self.write("daemon/docker.json", settings.to_string());
        let daemon = self.spawn(self.command("dockerd").env_remove("TMPDIR").arg("--config-file").arg(file));
        daemon.wait_until("an answer", || http::get(DOCKER_SOCKET, "/_ping").and_then(http::Reply::ok).is_ok());
        daemon
    }

    fn start_containerd(&self) -> Process {
        let network = json!({"cniVersion": "1.0.0", "name": "test", "plugins": [
            {"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true, "ipam":
                {"type": "host-local", "ranges": [[{"subnet": "10.88.0.0/16"}]], "routes": [{"dst": "0.0.0.0/0"}]}},
            {"type": "portmap", "capabilities": {"portMappings": true}},
        ]});
        let network = self.write("daemon/cni/10-test.conflist", network.to_string());
        let networks = network.parent().unwrap().display();
        let plugins =
            ["/usr/lib/cni", "/opt/cni/bin"].into_iter().find(|folder| Path::new(folder).join("bridge").exists());
        let plugins = plugins.expect("the CNI plugins are missing; run `make setup`");
        let systemd = uses_systemd();
        // The sandbox image is not loaded and cannot be pulled: mesolet has to bring it.
        let settings = format!(
            r#"version = 2
debug.level = "warn"
plugins."io.containerd.internal.v1.opt".path = "/var/lib/containerd/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost:1/pause:test"
restrict_oom_score_adj = true
cni = {{ bin_dir = "{plugins}", conf_dir = "{networks}" }}
containerd.runtimes.runc = {{ runtime_type = "io.containerd.runc.v2", options = {{ SystemdCgroup = {systemd} }} }}
"#
        );
        let file = self.write("daemon/containerd.toml", settings);
        let daemon = self.spawn(self.command("containerd").env_remove("TMPDIR").arg("--config").arg(file));
        daemon.wait_until("an answer", || UnixStream::connect(CONTAINERD_SOCKET).is_ok());
        daemon
    }
}

//! A real control plane on a machine, with no scheduler and no node.

use std::net::SocketAddrV4;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Mutex;

use mesolet_controlplane::{EtcdMember, Members};

use crate::{Kubectl, Machine, NODE_IP, Process};

/// etcd and an API server with RBAC, the Node authorizer and NodeRestriction, at `https://NODE_IP:6443`. It checks
/// kubelets' serving certificates against the cluster's authority.
pub struct ControlPlane<'m> {
    kubectl: Kubectl<'m>,
    files: mesolet_controlplane::ControlPlane,
    api_server_flags: Vec<String>,
    api_server: Mutex<Option<Process>>,
    others: Mutex<Vec<Process>>,
}

impl Machine {
    /// Returns when pods can be created in `default`. No controller runs until [`ControlPlane::start_controllers`].
    pub fn start_control_plane(&self) -> ControlPlane<'_> {
        self.start_control_plane_with(&[])
    }

    pub fn start_control_plane_with(&self, api_server_flags: &[&str]) -> ControlPlane<'_> {
        assert!(self.host.is_some(), "a control plane needs a machine with a network of its own");
        let address = SocketAddrV4::new(NODE_IP.parse().unwrap(), 6443);
        let dir = self.dir().join("control-plane");
        let members = Members { api_server: address, etcd: EtcdMember::on_loopback("local", [12379, 12380]) };
        let files = mesolet_controlplane::ControlPlane::prepare("mesolet-local", &dir, members).unwrap();
        let kubeconfig = dir.join("kubeconfig");
        files.write_kubeconfig(&kubeconfig, "admin", Some("system:masters")).unwrap();
        // In memory, where its syncs cost nothing.
        let etcd =
            self.spawn(self.command("etcd").args(files.etcd_args()).arg("--data-dir=/var/lib/control-plane-etcd"));
        let plane = ControlPlane {
            kubectl: Kubectl { machine: self, kubeconfig },
            files,
            api_server_flags: api_server_flags.iter().map(|&flag| flag.to_owned()).collect(),
            api_server: Mutex::default(),
            others: Mutex::new(vec![etcd]),
        };
        plane.start_api_server();
        crate::wait_for("the default namespace", || !plane.get("namespace/default").is_null());
        plane.apply(
            "---\n{apiVersion: v1, kind: ServiceAccount, metadata: {name: default}}\n---\n\
             {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: kubelet-client},
              roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: 'system:kubelet-api-admin'},
              subjects: [{kind: User, name: kube-apiserver-kubelet-client}]}",
        );
        plane
    }
}

impl<'m> Deref for ControlPlane<'m> {
    type Target = Kubectl<'m>;

    fn deref(&self) -> &Self::Target {
        &self.kubectl
    }
}

impl ControlPlane<'_> {
    pub fn url(&self) -> String {
        self.files.url()
    }

    pub fn ca_file(&self) -> PathBuf {
        self.files.ca_file()
    }

    /// Such as `("system:node:node1", Some("system:nodes"))`.
    pub fn kubeconfig_for(&self, user: &str, group: Option<&str>) -> PathBuf {
        let path = self.new_file().with_extension("conf");
        self.files.write_kubeconfig(&path, user, group).unwrap();
        path
    }

    /// The files of a certificate and its key: for a client, and with `hosts` for a server too.
    pub fn certificate_for(&self, user: &str, group: Option<&str>, hosts: &[&str]) -> (PathBuf, PathBuf) {
        let stem = self.new_file();
        self.files.write_certificate(&stem, user, group, hosts).unwrap();
        (stem.with_extension("crt"), stem.with_extension("key"))
    }

    /// The controller manager, which also signs approved certificate requests, gives Nodes their pod ranges and
    /// publishes the `kube-root-ca.crt` that a pod's token volume needs. A flag such as `--controllers=...` makes it
    /// cheaper. Returns at once.
    pub fn start_controllers(&self, flags: &[&str]) {
        let mut command = self.machine.command("kube-controller-manager");
        let process = self.machine.spawn(command.args(self.files.controller_manager_args()).args(flags));
        self.others.lock().unwrap().push(process);
    }

    /// Returns when it is ready.
    pub fn start_api_server(&self) {
        let mut command = self.machine.command("kube-apiserver");
        let process = self.machine.spawn(command.args(self.files.api_server_args()).args(&self.api_server_flags));
        process.wait_for_stderr("Serving securely");
        process.wait_until("readiness", || self.try_kubectl(&["get", "--raw=/readyz"]).code == 0);
        *self.api_server.lock().unwrap() = Some(process);
    }

    /// SIGKILL.
    pub fn kill_api_server(&self) {
        self.api_server.lock().unwrap().take().expect("no API server is running");
    }

    fn new_file(&self) -> PathBuf {
        self.machine.dir().join(format!("control-plane/user-{}", self.machine.next_number()))
    }
}

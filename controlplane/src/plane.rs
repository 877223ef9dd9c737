//! A control plane's members, their command-line arguments, and the directory with their certificates and kubeconfigs.

use std::fs::DirBuilder;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::error::Error;
use crate::pki::{self, Authority};

pub(crate) const CLUSTER_DOMAIN: &str = "cluster.local";
pub const POD_CIDR: &str = "10.244.0.0/16";
/// Kubernetes's default range overlaps 31000-32000, which Mesos agents offer.
const NODE_PORTS: &str = "30000-30999";
const SERVICE_CIDR: &str = "10.96.0.0/16";
const API_SERVICE_IP: &str = "10.96.0.1";
pub(crate) const DNS_SERVICE_IP: &str = "10.96.0.10";
/// The user as whom the API server calls kubelets.
pub(crate) const KUBELET_CLIENT_USER: &str = "kube-apiserver-kubelet-client";

/// Where the control plane's servers listen.
pub struct Members {
    pub api_server: SocketAddrV4,
    pub etcd: EtcdMember,
}

pub struct EtcdMember {
    pub name: String,
    pub client_address: SocketAddrV4,
    pub peer_address: SocketAddrV4,
}

impl EtcdMember {
    /// `ports` are for clients and for peers, in that order.
    pub fn on_loopback(name: &str, ports: [u16; 2]) -> Self {
        let [client_address, peer_address] = ports.map(|port| SocketAddrV4::new(Ipv4Addr::LOCALHOST, port));
        Self { name: name.to_owned(), client_address, peer_address }
    }
}

/// A control plane whose keys are on disk.
pub struct ControlPlane {
    pub(crate) name: String,
    dir: PathBuf,
    members: Members,
    authority: Authority,
}

impl ControlPlane {
    /// Creates the keys and certificates that `dir/pki` lacks. `name` is the cluster's name in kubeconfigs, in its
    /// authorities' subjects, and as the field manager of its add-ons.
    pub fn prepare(name: &str, dir: &Path, members: Members) -> Result<Self, Error> {
        let keys = dir.join("pki");
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&keys);
        created.map_err(|cause| Error::File { path: keys.clone(), cause })?;
        let authority = Authority::open(&keys, name, "ca")?;
        // The serving certificate is signed every time, since the address may have changed.
        let (full_name, ip) = (format!("kubernetes.default.svc.{CLUSTER_DOMAIN}"), members.api_server.ip().to_string());
        let hosts = ["kubernetes", "kubernetes.default", "kubernetes.default.svc", &full_name, API_SERVICE_IP, &ip];
        authority.sign("kube-apiserver", None, &hosts)?.write(&keys.join("apiserver"))?;
        authority.sign_if_absent("kubelet-client", KUBELET_CLIENT_USER, &[])?;
        // etcd and the front proxy have their own authorities. Otherwise any node's certificate would be accepted by
        // etcd, and could impersonate any user.
        let etcd_ip = members.etcd.client_address.ip().to_string();
        Authority::open(&keys, name, "etcd-ca")?.sign_if_absent("etcd", "etcd", &[&etcd_ip])?;
        Authority::open(&keys, name, "front-proxy-ca")?.sign_if_absent("front-proxy", "front-proxy-client", &[])?;
        pki::generate_key_if_absent(&keys.join("service-accounts"))?;
        let plane = Self { name: name.to_owned(), dir: dir.to_owned(), members, authority };
        plane.write_kubeconfig(&keys.join("controller-manager.conf"), "system:kube-controller-manager", None)?;
        Ok(plane)
    }

    /// The API server's URL.
    pub fn url(&self) -> String {
        format!("https://{}", self.members.api_server)
    }

    /// The certificate of the authority that signs for the API server, users and nodes. Its key is `ca.key` beside it.
    pub fn ca_file(&self) -> PathBuf {
        self.dir.join("pki/ca.crt")
    }

    /// Writes a client certificate to `STEM.crt` and `STEM.key`. With `hosts`, it is valid for a server too.
    pub fn write_certificate(&self, stem: &Path, user: &str, group: Option<&str>, hosts: &[&str]) -> Result<(), Error> {
        self.authority.sign(user, group, hosts)?.write(stem)
    }

    /// Writes a kubeconfig with a new client certificate embedded in it.
    pub fn write_kubeconfig(&self, path: &Path, user: &str, group: Option<&str>) -> Result<(), Error> {
        let credentials = self.authority.sign(user, group, &[])?;
        let encode = |text: &str| BASE64_STANDARD.encode(text);
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": self.name,
            "contexts": [{"name": self.name, "context": {"cluster": self.name, "user": user}}],
            "clusters": [{"name": self.name, "cluster": {
                "server": self.url(),
                "certificate-authority-data": encode(&self.authority.certificate),
            }}],
            "users": [{"name": user, "user": {
                "client-certificate-data": encode(&credentials.certificate),
                "client-key-data": encode(&credentials.key),
            }}],
        });
        pki::write_secret(path, &format!("{config:#}\n"))
    }

    pub fn etcd_args(&self) -> Vec<String> {
        let EtcdMember { name, client_address, peer_address } = &self.members.etcd;
        let [clients, peers] = [client_address, peer_address].map(|address| format!("https://{address}"));
        let mut args = vec![
            format!("--data-dir={}", self.dir.join("etcd").display()),
            format!("--name={name}"),
            "--logger=zap".to_owned(),
            format!("--listen-client-urls={clients}"),
            format!("--advertise-client-urls={clients}"),
            format!("--listen-peer-urls={peers}"),
            format!("--initial-advertise-peer-urls={peers}"),
            format!("--initial-cluster={name}={peers}"),
            // Even a single member waits for an election timeout before it serves.
            "--heartbeat-interval=50".to_owned(),
            "--election-timeout=250".to_owned(),
        ];
        for side in ["", "peer-"] {
            args.push(format!("--{side}client-cert-auth"));
            let files = [("cert-file", "etcd.crt"), ("key-file", "etcd.key"), ("trusted-ca-file", "etcd-ca.crt")];
            args.extend(files.map(|(flag, file)| self.pki_flag(&format!("{side}{flag}"), file)));
        }
        args
    }

    pub fn api_server_args(&self) -> Vec<String> {
        let fixed = [
            "--allow-privileged",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--enable-aggregator-routing",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
            "--requestheader-allowed-names=front-proxy-client",
            "--requestheader-username-headers=X-Remote-User",
            "--requestheader-group-headers=X-Remote-Group",
            "--requestheader-extra-headers-prefix=X-Remote-Extra-",
        ];
        let addresses = [
            format!("--bind-address={}", self.members.api_server.ip()),
            format!("--advertise-address={}", self.members.api_server.ip()),
            format!("--secure-port={}", self.members.api_server.port()),
            format!("--etcd-servers=https://{}", self.members.etcd.client_address),
            format!("--service-cluster-ip-range={SERVICE_CIDR}"),
            format!("--service-node-port-range={NODE_PORTS}"),
        ];
        let files = [
            ("client-ca-file", "ca.crt"),
            ("tls-cert-file", "apiserver.crt"),
            ("tls-private-key-file", "apiserver.key"),
            ("etcd-cafile", "etcd-ca.crt"),
            ("etcd-certfile", "etcd.crt"),
            ("etcd-keyfile", "etcd.key"),
            ("kubelet-certificate-authority", "ca.crt"),
            ("kubelet-client-certificate", "kubelet-client.crt"),
            ("kubelet-client-key", "kubelet-client.key"),
            ("requestheader-client-ca-file", "front-proxy-ca.crt"),
            ("proxy-client-cert-file", "front-proxy.crt"),
            ("proxy-client-key-file", "front-proxy.key"),
            ("service-account-key-file", "service-accounts.pub"),
            ("service-account-signing-key-file", "service-accounts.key"),
        ];
        let files = files.map(|(flag, file)| self.pki_flag(flag, file));
        fixed.map(str::to_owned).into_iter().chain(addresses).chain(files).collect()
    }

    pub fn controller_manager_args(&self) -> Vec<String> {
        let fixed = [
            "--leader-elect=false",
            "--secure-port=0",
            "--use-service-account-credentials",
            "--allocate-node-cidrs",
            "--node-monitor-period=1s",
            "--kube-api-qps=200",
            "--kube-api-burst=400",
        ];
        let others = [
            format!("--cluster-cidr={POD_CIDR}"),
            format!("--service-cluster-ip-range={SERVICE_CIDR}"),
            // Otherwise the controller manager creates the default directory, below /usr.
            format!("--flex-volume-plugin-dir={}", self.dir.join("flex-volumes").display()),
        ];
        let files = [
            ("kubeconfig", "controller-manager.conf"),
            ("root-ca-file", "ca.crt"),
            ("cluster-signing-cert-file", "ca.crt"),
            ("cluster-signing-key-file", "ca.key"),
            ("service-account-private-key-file", "service-accounts.key"),
        ];
        let files = files.map(|(flag, file)| self.pki_flag(flag, file));
        fixed.map(str::to_owned).into_iter().chain(others).chain(files).collect()
    }

    /// The flags of `mesolet scheduler` that follow from this control plane.
    pub fn scheduler_args(&self) -> [String; 3] {
        let [dns, domain] = [format!("--cluster-dns={DNS_SERVICE_IP}"), format!("--cluster-domain={CLUSTER_DOMAIN}")];
        [dns, "--leader-elect=false".to_owned(), domain]
    }

    fn pki_flag(&self, flag: &str, file: &str) -> String {
        format!("--{flag}={}", self.dir.join("pki").join(file).display())
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn prepare(dir: &Path) -> ControlPlane {
        let etcd = EtcdMember::on_loopback("only", [2379, 2380]);
        ControlPlane::prepare("test", dir, Members { api_server: "10.0.0.1:6443".parse().unwrap(), etcd }).unwrap()
    }

    #[test]
    fn preparing_again_keeps_the_authorities_and_the_service_account_key() {
        let dir = tempfile::tempdir().unwrap();
        let keys = || {
            prepare(dir.path());
            let names = ["ca.key", "etcd-ca.key", "front-proxy-ca.key", "service-accounts.key"];
            names.map(|name| std::fs::read(dir.path().join("pki").join(name)).unwrap())
        };
        assert_eq!(keys(), keys());
    }

    #[test]
    fn every_key_file_that_a_flag_names_exists() {
        let dir = tempfile::tempdir().unwrap();
        let plane = prepare(dir.path());
        let args = [plane.etcd_args(), plane.api_server_args(), plane.controller_manager_args()].concat();
        for (_, path) in args.iter().filter(|arg| arg.contains("/pki/")).filter_map(|arg| arg.split_once('=')) {
            assert!(Path::new(path).is_file(), "{path}");
        }
    }
}

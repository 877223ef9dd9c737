//! The files and command lines of an upstream control plane: etcd, the API server and the controller manager.

use std::fs::DirBuilder;
use std::net::SocketAddrV4;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::pki::{self, Authority};
use crate::Error;

pub(super) const POD_RANGE: &str = "10.244.0.0/16";
pub(super) const SERVICE_RANGE: &str = "10.96.0.0/16";
const API_SERVICE: &str = "10.96.0.1";
/// Mesos's agents offer 31000-32000, which Kubernetes's default overlaps.
const NODE_PORTS: &str = "30000-30999";
/// The API server's name towards kubelets.
pub(super) const KUBELET_CLIENT: &str = "kube-apiserver-kubelet-client";

/// It starts nothing itself.
pub struct ControlPlane {
    dir: PathBuf,
    address: SocketAddrV4,
    etcd_ports: [u16; 2],
    authority: Authority,
}

impl ControlPlane {
    /// Makes in `dir` the keys that are not there yet. The API server will listen on `address`, and etcd on loopback,
    /// for clients and for peers.
    pub fn prepare(dir: &Path, address: SocketAddrV4, etcd_ports: [u16; 2]) -> Result<Self, Error> {
        let keys = dir.join("pki");
        DirBuilder::new().recursive(true).mode(0o700).create(&keys).map_err(Error::at(&keys))?;
        let authority = Authority::open(&keys, "ca")?;
        // Signed every time, since the address may have changed.
        let names =
            ["kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"];
        let ip = address.ip().to_string();
        let hosts = [&names[..], &[API_SERVICE, &ip]].concat();
        authority.sign("kube-apiserver", None, &hosts)?.write(&keys.join("apiserver"))?;
        authority.provide("kubelet-client", KUBELET_CLIENT, &[])?;
        // Authorities of their own, or any node's certificate would open etcd and speak for any user.
        Authority::open(&keys, "etcd-ca")?.provide("etcd", "etcd", &["127.0.0.1"])?;
        Authority::open(&keys, "front-proxy-ca")?.provide("front-proxy", "front-proxy-client", &[])?;
        pki::provide_key(&keys.join("service-accounts"))?;
        let plane = Self { dir: dir.to_owned(), address, etcd_ports, authority };
        plane.write_kubeconfig(&keys.join("controller-manager.conf"), "system:kube-controller-manager", None)?;
        Ok(plane)
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    /// The certificate of the authority behind the API server, its users and its nodes. The key is `ca.key` beside it.
    pub fn ca_file(&self) -> PathBuf {
        self.dir.join("pki/ca.crt")
    }

    /// Writes `STEM.crt` and `STEM.key`, for a client, and with `hosts` for a server too.
    pub fn write_certificate(&self, stem: &Path, user: &str, group: Option<&str>, hosts: &[&str]) -> Result<(), Error> {
        self.authority.sign(user, group, hosts)?.write(stem)
    }

    /// The file refers to no other.
    pub fn write_kubeconfig(&self, path: &Path, user: &str, group: Option<&str>) -> Result<(), Error> {
        let credentials = self.authority.sign(user, group, &[])?;
        let encode = |text: &str| BASE64_STANDARD.encode(text);
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "mesolet-local",
            "contexts": [{"name": "mesolet-local", "context": {"cluster": "mesolet-local", "user": user}}],
            "clusters": [{"name": "mesolet-local", "cluster": {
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

    /// The arguments of `etcd`.
    pub fn etcd(&self) -> Vec<String> {
        let [clients, peers] = self.etcd_ports.map(|port| format!("https://127.0.0.1:{port}"));
        let mut args = vec![
            format!("--data-dir={}", self.dir.join("etcd").display()),
            "--name=local".to_owned(),
            "--logger=zap".to_owned(),
            format!("--listen-client-urls={clients}"),
            format!("--advertise-client-urls={clients}"),
            format!("--listen-peer-urls={peers}"),
            format!("--initial-advertise-peer-urls={peers}"),
            format!("--initial-cluster=local={peers}"),
            // The only member still waits out an election before it serves.
            "--heartbeat-interval=50".to_owned(),
            "--election-timeout=250".to_owned(),
        ];
        for side in ["", "peer-"] {
            args.push(format!("--{side}client-cert-auth"));
            let files = [("cert-file", "etcd.crt"), ("key-file", "etcd.key"), ("trusted-ca-file", "etcd-ca.crt")];
            args.extend(files.map(|(flag, file)| self.key_flag(&format!("{side}{flag}"), file)));
        }
        args
    }

    /// The arguments of `kube-apiserver`.
    pub fn api_server(&self) -> Vec<String> {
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
            format!("--bind-address={}", self.address.ip()),
            format!("--advertise-address={}", self.address.ip()),
            format!("--secure-port={}", self.address.port()),
            format!("--etcd-servers=https://127.0.0.1:{}", self.etcd_ports[0]),
            format!("--service-cluster-ip-range={SERVICE_RANGE}"),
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
        let files = files.map(|(flag, file)| self.key_flag(flag, file));
        fixed.map(str::to_owned).into_iter().chain(addresses).chain(files).collect()
    }

    /// The arguments of `kube-controller-manager`.
    pub fn controller_manager(&self) -> Vec<String> {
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
            format!("--cluster-cidr={POD_RANGE}"),
            format!("--service-cluster-ip-range={SERVICE_RANGE}"),
            // It would make the default one, in the host's /usr.
            format!("--flex-volume-plugin-dir={}", self.dir.join("flex-volumes").display()),
        ];
        let files = [
            ("kubeconfig", "controller-manager.conf"),
            ("root-ca-file", "ca.crt"),
            ("cluster-signing-cert-file", "ca.crt"),
            ("cluster-signing-key-file", "ca.key"),
            ("service-account-private-key-file", "service-accounts.key"),
        ];
        let files = files.map(|(flag, file)| self.key_flag(flag, file));
        fixed.map(str::to_owned).into_iter().chain(others).chain(files).collect()
    }

    fn key_flag(&self, flag: &str, file: &str) -> String {
        format!("--{flag}={}", self.dir.join("pki").join(file).display())
    }
}

//! The command-line arguments of the control plane's programs.

use crate::plane::{CLUSTER_DOMAIN, ControlPlane, DNS_SERVICE_IP, EtcdMember, SERVICE_CIDR};

const POD_CIDR: &str = "10.244.0.0/16";
/// Kubernetes's default range overlaps 31000-32000, which Mesos agents offer.
const NODE_PORTS: &str = "30000-30999";

impl ControlPlane {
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
        [
            format!("--cluster-dns={DNS_SERVICE_IP}"),
            "--leader-elect=false".to_owned(),
            format!("--cluster-domain={CLUSTER_DOMAIN}"),
        ]
    }

    fn pki_flag(&self, flag: &str, file: &str) -> String {
        format!("--{flag}={}", self.dir.join("pki").join(file).display())
    }
}

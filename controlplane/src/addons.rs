//! What a new cluster needs besides its programs: RBAC objects and cluster DNS.

use std::net::SocketAddrV4;

use serde_json::{Value, json};

use crate::error::Error;
use crate::plane::{CLUSTER_DOMAIN, ControlPlane, DNS_SERVICE_IP, KUBELET_CLIENT_USER};

pub const DNS_USER: &str = "coredns";
/// The user to whom `deploy/rbac.yaml` grants the scheduler's permissions.
pub const SCHEDULER_USER: &str = "mesolet-scheduler";

/// An object to create or update with server-side apply.
pub struct Addon {
    /// The path and query of the PATCH request.
    pub path: String,
    pub object: Value,
}

impl ControlPlane {
    /// The configuration of a CoreDNS server. `kubeconfig` is the path of one for [`DNS_USER`]. `upstream` is the path
    /// of a `resolv.conf`, whose servers answer for names outside the cluster.
    pub fn corefile(&self, dns: SocketAddrV4, readiness_port: u16, kubeconfig: &str, upstream: Option<&str>) -> String {
        let (ip, port, context) = (dns.ip(), dns.port(), &self.name);
        let forward = upstream.map(|file| format!("forward . {file}")).unwrap_or_default();
        let fallthrough = if upstream.is_some() { "fallthrough in-addr.arpa ip6.arpa" } else { "" };
        format!(
            ".:{port} {{\n bind {ip}\n errors\n ready {ip}:{readiness_port}\n \
             kubernetes {CLUSTER_DOMAIN} in-addr.arpa ip6.arpa {{\n  kubeconfig {kubeconfig} {context}\n  \
             pods insecure\n  {fallthrough}\n }}\n {forward}\n}}\n"
        )
    }

    /// The permissions of the scheduler, of CoreDNS and of the API server at kubelets, and the `kube-dns` Service,
    /// which leads to `dns`. CoreDNS is not a pod, so its EndpointSlice is among them.
    pub fn addons(&self, dns: SocketAddrV4) -> Result<Vec<Addon>, Error> {
        let rbac = serde_saphyr::from_multiple(include_str!("../../deploy/rbac.yaml"));
        let objects: Vec<Value> = rbac.map_err(|cause| Error::Rbac(cause.into()))?;
        let objects = objects.into_iter().chain(self.generated_objects(dns));
        Ok(objects.map(|object| Addon { path: self.apply_path(&object), object }).collect())
    }

    fn apply_path(&self, object: &Value) -> String {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
        let version = text("/apiVersion").unwrap_or_default();
        format!(
            "/{}/{version}{}/{}s/{}?fieldManager={}&force=true",
            if version == "v1" { "api" } else { "apis" },
            text("/metadata/namespace").map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default(),
            text("/kind").unwrap_or_default().to_lowercase(),
            text("/metadata/name").unwrap_or_default(),
            self.name,
        )
    }

    fn generated_objects(&self, dns: SocketAddrV4) -> [Value; 5] {
        const RBAC: &str = "rbac.authorization.k8s.io";
        let binding = |user: &str, role: &str| {
            json!({
                "apiVersion": format!("{RBAC}/v1"), "kind": "ClusterRoleBinding", "metadata": {"name": user},
                "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
                "subjects": [{"apiGroup": RBAC, "kind": "User", "name": user}],
            })
        };
        let ports =
            |port: u16| json!([{"name": "dns", "port": port, "protocol": "UDP"}, {"name": "dns-tcp", "port": port}]);
        [
            binding(KUBELET_CLIENT_USER, "system:kubelet-api-admin"),
            binding(DNS_USER, DNS_USER),
            json!({
                "apiVersion": format!("{RBAC}/v1"), "kind": "ClusterRole", "metadata": {"name": DNS_USER},
                "rules": [
                    {"apiGroups": [""], "resources": ["endpoints", "namespaces", "pods", "services"], "verbs": ["list", "watch"]},
                    {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]},
                ],
            }),
            json!({
                "apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "kube-system", "name": "kube-dns"},
                "spec": {"clusterIP": DNS_SERVICE_IP, "ports": ports(53)},
            }),
            json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
                "metadata": {"namespace": "kube-system", "name": "kube-dns", "labels": {
                    "kubernetes.io/service-name": "kube-dns", "endpointslice.kubernetes.io/managed-by": self.name,
                }},
                "addressType": "IPv4", "ports": ports(dns.port()), "endpoints": [{"addresses": [dns.ip()]}],
            }),
        ]
    }
}

#[cfg(test)]
mod tests {
    use crate::plane::tests::prepare;

    #[test]
    fn each_addon_has_the_path_of_its_resource() {
        let dir = tempfile::tempdir().unwrap();
        let addons = prepare(dir.path()).addons("10.0.0.1:53".parse().unwrap()).unwrap();
        for path in [
            "/api/v1/namespaces/kube-system/services/kube-dns?fieldManager=test&force=true",
            "/apis/rbac.authorization.k8s.io/v1/clusterroles/coredns?fieldManager=test&force=true",
        ] {
            assert!(addons.iter().any(|addon| addon.path == path), "{path}");
        }
    }

    #[test]
    fn coredns_forwards_only_if_it_has_an_upstream() {
        let dir = tempfile::tempdir().unwrap();
        let (plane, address) = (prepare(dir.path()), "10.0.0.1:53".parse().unwrap());
        let corefile = |upstream| plane.corefile(address, 8181, "k", upstream);
        assert!(corefile(Some("resolv.conf")).contains("forward . resolv.conf"));
        assert!(!corefile(None).contains("forward") && !corefile(None).contains("fallthrough"));
    }
}

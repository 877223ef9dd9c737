//! Decides which network all of the cluster's pods are on: that of `--pod-network`, or else the one that it has had.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use mesolet_config::{Choice, NetworkOptions, PodNetworkMode};
use mesolet_kubeapi::retry_transient;
use mesolet_pod::PodExt;
use tracing::warn;

use super::nodes::object::FRAMEWORK_ID;
use crate::Error;
use crate::manifests::Journal;

const PAGE_SIZE: u32 = 500;

/// Sets the mode in the executors' `options`, and in the journal.
pub(crate) async fn resolve(client: Client, journal: &mut Journal, options: &mut NetworkOptions) -> Result<(), Error> {
    if options.cluster_mode().is_none() {
        return Ok(());
    }
    let mode = match (options.pod_network.or(journal.pod_network), &journal.framework) {
        (Some(mode), _) => mode,
        (None, Some(framework)) if options.pod_cidr.is_none() => infer(client, framework, &options.conf_dir()).await?,
        (None, _) => PodNetworkMode::Mesolet,
    };
    // An executor takes no flag to mean mesolet's own network, and a default is never sent.
    options.pod_network = Some(mode).filter(|mode| *mode != PodNetworkMode::Mesolet);
    mesolet_network::cni::check_flags(options).map_err(Error::PodNetwork)?;
    if journal.pod_network.replace(mode).is_some_and(|former| former != mode) {
        let advice =
            "each node changes with `mesolet node restart`, and pods on the two networks may not reach each other";
        warn!("the pod network is now {}: {advice}", mode.name());
    }
    Ok(())
}

/// For a running cluster whose journal names no mode: the journal was deleted, or is from a release in which each
/// node's files chose. Those files cannot be seen from here. If the answer is wrong, executors refuse the upgrade.
async fn infer(client: Client, framework: &str, conf_dir: &Path) -> Result<PodNetworkMode, Error> {
    let api_error = |error: kube::Error| Error::Api(error.into());
    let (nodes, all) = (Api::<Node>::all(client.clone()), ListParams::default());
    let nodes = retry_transient("the Nodes", || nodes.list(&all)).await.map_err(api_error)?;
    let own = nodes.iter().filter(|node| node.annotations().get(FRAMEWORK_ID).is_some_and(|id| id == framework));
    let range = |node: &Node| node.spec.as_ref()?.pod_cidr.as_ref()?.parse().ok();
    let mut evidence = Evidence { ranges: own.map(|node| (node.name_any(), range(node))).collect(), ..<_>::default() };
    let (pods, mut page) = (Api::<Pod>::all(client), all.fields("status.phase=Running").limit(PAGE_SIZE));
    loop {
        let list = retry_transient("the pods", || pods.list(&page)).await.map_err(api_error)?;
        list.iter().for_each(|pod| evidence.add(pod, conf_dir));
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            break;
        }
    }
    let Some(cause) = evidence.why_cni() else { return Ok(PodNetworkMode::Mesolet) };
    warn!("taking --pod-network cni, since {cause}; give the flag if that is wrong");
    Ok(PodNetworkMode::Cni)
}

#[derive(Default)]
struct Evidence {
    /// Of the framework's Nodes.
    ranges: BTreeMap<String, Option<IpNet>>,
    /// A pod that can write where CNI configurations are.
    installer: Option<String>,
    has_pod_in_range: bool,
    has_pod_out_of_range: bool,
}

impl Evidence {
    fn add(&mut self, pod: &Pod, conf_dir: &Path) {
        let Some(spec) = &pod.spec else { return };
        let Some(range) = spec.node_name.as_ref().and_then(|node| self.ranges.get(node)) else { return };
        if spec.host_network != Some(true) {
            if let Some(ip) = pod.status.as_ref().and_then(|status| status.pod_ip.as_ref()?.parse::<IpAddr>().ok()) {
                let is_in_range = range.is_some_and(|range| range.contains(&ip));
                self.has_pod_in_range |= is_in_range;
                self.has_pod_out_of_range |= !is_in_range;
            }
            return;
        }
        let is_conf_dir = |path: &Path| path == conf_dir || Some(path) == conf_dir.parent() && path.ends_with("cni");
        let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        let mounts = containers.flat_map(|container| container.volume_mounts.iter().flatten());
        let writable = Vec::from_iter(mounts.filter(|it| it.read_only != Some(true)).map(|it| &it.name));
        let mut volumes = spec.volumes.iter().flatten().filter(|volume| writable.contains(&&volume.name));
        if volumes.any(|volume| volume.host_path.as_ref().is_some_and(|it| is_conf_dir(Path::new(&it.path)))) {
            self.installer = Some(format!("the pod {} writes to {}", pod.full_name(), conf_dir.display()));
        }
    }

    fn why_cni(self) -> Option<String> {
        let is_elsewhere = self.has_pod_out_of_range && !self.has_pod_in_range;
        self.installer.or_else(|| is_elsewhere.then(|| "no pod has an address in its Node's podCIDR".to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn is_cni(pods: &[Value]) -> bool {
        let mut evidence = Evidence { ranges: [("a".into(), "10.1.0.0/24".parse().ok())].into(), ..<_>::default() };
        for pod in pods {
            evidence.add(&serde_json::from_value(pod.clone()).unwrap(), Path::new("/etc/cni/net.d"));
        }
        evidence.why_cni().is_some()
    }

    #[test]
    fn a_cluster_whose_pods_are_all_outside_their_nodes_ranges_has_a_cni_network() {
        let at = |node, ip| json!({"spec": {"nodeName": node, "containers": []}, "status": {"podIP": ip}});
        assert!(is_cni(&[at("a", "192.168.0.2")]));
        assert!(!is_cni(&[at("a", "192.168.0.2"), at("a", "10.1.0.2")]));
        assert!(!is_cni(&[at("not-ours", "192.168.0.2")]));
    }

    #[test]
    fn a_cluster_with_a_pod_that_installs_a_configuration_has_a_cni_network() {
        let mounts = |path, read_only| {
            let containers =
                json!([{"name": "c", "volumeMounts": [{"name": "v", "mountPath": "/v", "readOnly": read_only}]}]);
            let volumes = json!([{"name": "v", "hostPath": {"path": path}}]);
            is_cni(&[
                json!({"spec": {"nodeName": "a", "hostNetwork": true, "containers": containers, "volumes": volumes}}),
            ])
        };
        assert!(mounts("/etc/cni/net.d/", false) && mounts("/etc/cni", false));
        assert!(!mounts("/etc/cni/net.d", true) && !mounts("/etc", false));
    }
}

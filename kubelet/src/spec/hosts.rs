//! A pod's host name, and its `/etc/hosts`.

use std::io;

use k8s_openapi::api::core::v1::Pod;
use mesolet_pod::PodExt;

use super::error::SpecError;
use crate::pod_context::PodContext;

const MAX_LABEL_LENGTH: usize = 63;
const MAX_KERNEL_HOSTNAME_LENGTH: usize = 64;
const WELL_KNOWN: [(&str, &str); 6] = [
    ("127.0.0.1", "localhost"),
    ("::1", "localhost ip6-localhost ip6-loopback"),
    ("fe00::0", "ip6-localnet"),
    ("fe00::0", "ip6-mcastprefix"),
    ("fe00::1", "ip6-allnodes"),
    ("fe00::2", "ip6-allrouters"),
];

pub(super) struct Hostname {
    short: String,
    /// Only a pod with a subdomain has one.
    fqdn: Option<String>,
}

impl Hostname {
    pub(super) fn new(context: &PodContext<'_>) -> Self {
        let (spec, pod) = (context.pod.pod_spec(), context.pod.full_name());
        let name = spec.hostname.as_deref().unwrap_or(&pod.name);
        let short = name[..name.floor_char_boundary(MAX_LABEL_LENGTH)].trim_end_matches(['-', '.']).to_owned();
        let domain = &context.settings.dns.cluster_domain;
        let fqdn =
            spec.subdomain.as_ref().map(|subdomain| format!("{short}.{subdomain}.{}.svc.{domain}", pod.namespace));
        Self { short, fqdn }
    }

    pub(super) fn for_kernel(self, pod: &Pod) -> Result<String, SpecError> {
        match self.fqdn.filter(|_| pod.pod_spec().set_hostname_as_fqdn == Some(true)) {
            Some(fqdn) if fqdn.len() > MAX_KERNEL_HOSTNAME_LENGTH => {
                Err(SpecError::FqdnTooLong { fqdn, limit: MAX_KERNEL_HOSTNAME_LENGTH })
            }
            name => Ok(name.unwrap_or(self.short)),
        }
    }
}

pub(super) fn file_contents(context: &PodContext<'_>) -> io::Result<String> {
    let mut text = if context.pod.uses_host_network() {
        let node_hosts = String::from_utf8_lossy(&std::fs::read("/etc/hosts")?).into_owned();
        format!("# Kubernetes-managed hosts file (host network).\n{node_hosts}")
    } else {
        let Hostname { short, fqdn } = Hostname::new(context);
        let names = fqdn.map_or(short.clone(), |fqdn| format!("{fqdn}\t{short}"));
        let well_known = WELL_KNOWN.iter().map(|(address, names)| format!("{address}\t{names}\n"));
        let lines: String = well_known.chain(context.pod_ips.iter().map(|ip| format!("{ip}\t{names}\n"))).collect();
        format!("# Kubernetes-managed hosts file.\n{lines}")
    };
    for (index, alias) in context.pod.pod_spec().host_aliases.iter().flatten().enumerate() {
        let heading = if index == 0 { "\n# Entries added by HostAliases.\n" } else { "" };
        text += &format!("{heading}{}\t{}\n", alias.ip, alias.hostnames.as_deref().unwrap_or_default().join("\t"));
    }
    Ok(text)
}

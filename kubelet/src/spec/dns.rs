//! How a pod resolves names: its `resolv.conf`, its host name and its `/etc/hosts`.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io};

use k8s_openapi::api::core::v1::PodDNSConfig;
use mesolet_pod::PodExt;
use mesolet_runtime::Dns;

use super::SpecError;
use crate::pod_context::PodContext;

const MAX_SERVERS: usize = 3;
const MAX_SEARCHES: usize = 32;
const MAX_SEARCH_LINE_LENGTH: usize = 2048;
/// Lists the upstream servers of systemd's stub resolver, whose loopback address no pod can reach.
const SYSTEMD_RESOLV_CONF: &str = "/run/systemd/resolve/resolv.conf";
const MAX_LABEL_LENGTH: usize = 63;
const MAX_KERNEL_HOSTNAME_LENGTH: usize = 64;
const WELL_KNOWN_HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n\
    fe00::0\tip6-localnet\nfe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n";

/// The reason and message of an event.
type Warning = (&'static str, String);

pub(super) fn configure(context: &PodContext<'_>) -> Result<(Dns, Vec<Warning>), SpecError> {
    let (settings, spec) = (&context.settings.dns, context.pod.pod_spec());
    let policy = spec.dns_policy.as_deref().unwrap_or("ClusterFirst");
    let cluster_first =
        policy == "ClusterFirstWithHostNet" || (policy == "ClusterFirst" && !context.pod.uses_host_network());
    let mut warnings = Vec::new();
    let mut dns = if policy == "None" { Dns::default() } else { read_host_config(settings.resolv_conf.as_deref())? };
    if cluster_first && !settings.cluster_dns.is_empty() {
        let (namespace, domain) = (context.pod.full_name().namespace, &settings.cluster_domain);
        if !domain.is_empty() {
            dns.searches.splice(..0, [format!("{namespace}.svc.{domain}"), format!("svc.{domain}"), domain.clone()]);
        }
        dns.servers = settings.cluster_dns.iter().map(ToString::to_string).collect();
        dns.options = vec!["ndots:5".to_owned()];
    } else {
        if cluster_first {
            let message = "the kubelet has no --cluster-dns, so the ClusterFirst policy falls back to Default";
            warnings.push(("MissingClusterDNS", message.to_owned()));
        }
        // Given an empty configuration, the runtime would copy the host's, which the operator has turned off.
        if policy != "None" && settings.resolv_conf.as_deref() == Some("") {
            let server = if context.node.ip.is_ipv4() { "127.0.0.1" } else { "::1" };
            dns = Dns { servers: vec![server.to_owned()], searches: vec![".".to_owned()], options: Vec::new() };
        }
    }
    if let Some(config) = &spec.dns_config {
        merge(&mut dns, config);
    }
    warnings.extend(apply_limits(&mut dns).into_iter().map(|message| ("DNSConfigForming", message)));
    Ok((dns, warnings))
}

fn read_host_config(file: Option<&str>) -> Result<Dns, SpecError> {
    let read = |path: &str| match fs::read(path) {
        Err(error) if file.is_none() && error.kind() == io::ErrorKind::NotFound => Ok(Dns::default()),
        Err(cause) => Err(SpecError::File { path: path.into(), cause }),
        Ok(bytes) => Ok(parse(&String::from_utf8_lossy(&bytes))),
    };
    match file {
        Some("") => Ok(Dns::default()),
        Some(path) => read(path),
        None => {
            let dns = read("/etc/resolv.conf")?;
            let is_systemd_stub = dns.servers == ["127.0.0.53"] && Path::new(SYSTEMD_RESOLV_CONF).exists();
            if is_systemd_stub { read(SYSTEMD_RESOLV_CONF) } else { Ok(dns) }
        }
    }
}

fn parse(text: &str) -> Dns {
    let mut dns = Dns::default();
    for line in text.trim_start_matches('\u{feff}').lines() {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with(['#', ';']));
        match words.next() {
            Some("nameserver") => dns.servers.extend(words.next().map(str::to_owned)),
            Some("search") => {
                let domains = words.map(|domain| domain.strip_suffix('.').unwrap_or(domain));
                dns.searches = domains.filter(|domain| !domain.is_empty()).map(str::to_owned).collect();
            }
            Some("options") => words.for_each(|option| set_option(&mut dns.options, option.to_owned())),
            _ => {}
        }
    }
    dns
}

fn set_option(options: &mut Vec<String>, option: String) {
    options.retain(|existing| existing.split(':').next() != option.split(':').next());
    options.push(option);
}

fn merge(dns: &mut Dns, config: &PodDNSConfig) {
    dns.servers.extend(config.nameservers.iter().flatten().cloned());
    dns.searches.extend(config.searches.iter().flatten().cloned());
    for option in config.options.iter().flatten() {
        let name = option.name.clone().unwrap_or_default();
        let value = option.value.as_deref().filter(|value| !value.is_empty());
        set_option(&mut dns.options, value.map_or(name.clone(), |value| format!("{name}:{value}")));
    }
}

/// Truncates the lists to the limits of resolvers. Returns a warning for each list that was truncated.
fn apply_limits(dns: &mut Dns) -> Vec<String> {
    for list in [&mut dns.servers, &mut dns.searches] {
        let mut seen = BTreeSet::new();
        list.retain(|item| seen.insert(item.clone()));
    }
    let mut warnings = Vec::new();
    if dns.servers.len() > MAX_SERVERS {
        dns.servers.truncate(MAX_SERVERS);
        let prefix = "Nameserver limits were exceeded, some nameservers have been omitted";
        warnings.push(format!("{prefix}, the applied nameserver line is: {}", dns.servers.join(" ")));
    }
    let requested = dns.searches.len();
    dns.searches.truncate(MAX_SEARCHES);
    while dns.searches.join(" ").len() > MAX_SEARCH_LINE_LENGTH {
        dns.searches.pop();
    }
    if dns.searches.len() < requested {
        let prefix = "Search Line limits were exceeded, some search paths have been omitted";
        warnings.push(format!("{prefix}, the applied search line is: {}", dns.searches.join(" ")));
    }
    warnings
}

/// The pod's short host name, and its FQDN if it has a subdomain.
fn host_names(context: &PodContext<'_>) -> (String, Option<String>) {
    let (spec, pod) = (context.pod.pod_spec(), context.pod.full_name());
    let name = spec.hostname_override.as_ref().or(spec.hostname.as_ref()).unwrap_or(&pod.name);
    let short = name[..name.floor_char_boundary(MAX_LABEL_LENGTH)].trim_end_matches(['-', '.']).to_owned();
    let domain = &context.settings.dns.cluster_domain;
    let subdomain = spec.subdomain.as_ref().filter(|_| spec.hostname_override.is_none());
    let fqdn = subdomain.map(|subdomain| format!("{short}.{subdomain}.{}.svc.{domain}", pod.namespace));
    (short, fqdn)
}

pub(super) fn kernel_hostname(context: &PodContext<'_>) -> Result<String, SpecError> {
    let ((short, fqdn), limit) = (host_names(context), MAX_KERNEL_HOSTNAME_LENGTH);
    match fqdn.filter(|_| context.pod.pod_spec().set_hostname_as_fqdn == Some(true)) {
        Some(fqdn) if fqdn.len() > limit => Err(SpecError::FqdnTooLong { fqdn, limit }),
        name => Ok(name.unwrap_or(short)),
    }
}

pub(super) fn hosts_file(context: &PodContext<'_>) -> io::Result<String> {
    let mut text = if context.pod.uses_host_network() {
        let node_hosts = String::from_utf8_lossy(&std::fs::read("/etc/hosts")?).into_owned();
        format!("# Kubernetes-managed hosts file (host network).\n{node_hosts}")
    } else {
        let (short, fqdn) = host_names(context);
        let names = fqdn.map_or(short.clone(), |fqdn| format!("{fqdn}\t{short}"));
        let lines: String = context.pod_ips.iter().map(|ip| format!("{ip}\t{names}\n")).collect();
        format!("# Kubernetes-managed hosts file.\n{WELL_KNOWN_HOSTS}{lines}")
    };
    for (index, alias) in context.pod.pod_spec().host_aliases.iter().flatten().enumerate() {
        let heading = if index == 0 { "\n# Entries added by HostAliases.\n" } else { "" };
        text += &format!("{heading}{}\t{}\n", alias.ip, alias.hostnames.as_deref().unwrap_or_default().join("\t"));
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Fixture;

    const HOST: &str = "# made by hand\r\nsearch old.test\r\nnameserver 10.0.0.1 # ours\r\nsearch host.test. .\r\noptions ndots:2 rotate\r\n";

    fn resolver(spec: &str, cluster_dns: bool) -> (String, Vec<&'static str>) {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, HOST).unwrap();
        let flags = [("resolv-conf", file.path().to_str().unwrap()), ("cluster-dns", "10.96.0.10")];
        let pod = format!("metadata: {{name: p, namespace: n}}\nspec: {{containers: [{{name: m, image: i}}], {spec}}}");
        let pod = pod.replace("namespace: n}", "namespace: 'n'}");
        let fixture = Fixture::new(&pod, &flags[..1 + usize::from(cluster_dns)]);
        let (dns, warnings) = configure(&fixture.context()).unwrap();
        let lists = [dns.servers, dns.searches, dns.options].map(|list| list.join(" "));
        (lists.join(" | "), warnings.iter().map(|(reason, _)| *reason).collect())
    }

    #[test]
    fn each_policy_gives_upstreams_configuration() {
        let host = "10.0.0.1 | host.test | ndots:2 rotate";
        let cluster = "10.96.0.10 | n.svc.cluster.local svc.cluster.local cluster.local host.test | ndots:5";
        for (spec, expected) in [
            ("", cluster),
            ("dnsPolicy: Default", host),
            ("hostNetwork: true", host),
            ("hostNetwork: true, dnsPolicy: ClusterFirstWithHostNet", cluster),
            ("dnsPolicy: None, dnsConfig: {nameservers: [10.1.1.1]}", "10.1.1.1 |  | "),
        ] {
            assert_eq!(resolver(spec, true), (expected.to_owned(), vec![]), "{spec}");
        }
    }

    #[test]
    fn with_no_cluster_dns_a_pod_gets_the_hosts_configuration_and_a_warning() {
        let host = "10.0.0.1 | host.test | ndots:2 rotate";
        assert_eq!(resolver("", false), (host.to_owned(), vec!["MissingClusterDNS"]));
    }

    #[test]
    fn a_pods_dns_config_is_merged_in_and_truncated_to_the_limits() {
        let config = "{nameservers: [10.0.0.2, 10.0.0.3, 10.0.0.4], searches: [host.test, b], options: [{name: ndots, value: '1'}]}";
        let expected = "10.0.0.1 10.0.0.2 10.0.0.3 | host.test b | rotate ndots:1".to_owned();
        assert_eq!(
            resolver(&format!("dnsPolicy: Default, dnsConfig: {config}"), true),
            (expected, vec!["DNSConfigForming"])
        );
    }
}

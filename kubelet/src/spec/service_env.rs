//! The environment variables that give a Service's address, including those in the format of Docker's links.

use k8s_openapi::api::core::v1::Service;

pub(super) fn variables(service: &Service) -> Vec<(String, String)> {
    let to_env_name = |name: &str| name.to_uppercase().replace('-', "_");
    let (name, spec) = (to_env_name(service.metadata.name.as_deref().unwrap_or_default()), service.spec.as_ref());
    let Some(ip) = spec.and_then(|spec| spec.cluster_ip.as_deref()).filter(|ip| !matches!(*ip, "" | "None")) else {
        return Vec::new();
    };
    let host = if ip.contains(':') { format!("[{ip}]") } else { ip.to_owned() };
    let mut variables = vec![(format!("{name}_SERVICE_HOST"), ip.to_owned())];
    for (index, port) in spec.iter().flat_map(|spec| spec.ports.iter().flatten()).enumerate() {
        let (number, protocol) = (port.port.to_string(), port.protocol.as_deref().unwrap_or("TCP"));
        let (url, link) =
            (format!("{}://{host}:{number}", protocol.to_lowercase()), format!("{name}_PORT_{number}_{protocol}"));
        if index == 0 {
            variables.extend([(format!("{name}_SERVICE_PORT"), number.clone()), (format!("{name}_PORT"), url.clone())]);
        }
        let port_name = port.name.as_deref().filter(|port| !port.is_empty());
        variables.extend(port_name.map(|port| (format!("{name}_SERVICE_PORT_{}", to_env_name(port)), number.clone())));
        variables.extend([
            (format!("{link}_PROTO"), protocol.to_lowercase()),
            (format!("{link}_PORT"), number),
            (format!("{link}_ADDR"), ip.to_owned()),
            (link, url),
        ]);
    }
    variables
}

//! The values that the API server fills in when it creates a pod.

use k8s_openapi::api::core::v1::{
    Container, DownwardAPIVolumeFile, HTTPGetAction, ObjectFieldSelector, Pod, PodSpec, Probe, ResourceRequirements,
    Volume,
};

use crate::requests::{CPU, MEMORY, ResourceList, container_request, peak};
use crate::{PodExt, Quantity};

const FILE_MODE: i32 = 0o644;

/// Also puts quantities in canonical form, and turns empty strings that mean "unset" into `None`.
pub(crate) fn apply_defaults(pod: &mut Pod) {
    set_default(&mut pod.metadata.namespace, "default");
    let spec = pod.spec.get_or_insert_default();
    pod_spec(spec);
    let host_network = spec.host_network == Some(true);
    for each in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        container(each, host_network);
    }
    spec.volumes.iter_mut().flatten().for_each(volume);
    pod_level_requests(pod);
}

fn pod_spec(spec: &mut PodSpec) {
    set_default(&mut spec.dns_policy, "ClusterFirst");
    set_default(&mut spec.restart_policy, "Always");
    set_default(&mut spec.scheduler_name, "default-scheduler");
    spec.enable_service_links.get_or_insert(true);
    spec.security_context.get_or_insert_default();
    let grace = spec.termination_grace_period_seconds.get_or_insert(30);
    if *grace < 0 {
        *grace = 1;
    }
    clear_empty([&mut spec.hostname, &mut spec.subdomain, &mut spec.node_name, &mut spec.priority_class_name]);
    clear_empty([&mut spec.service_account, &mut spec.service_account_name]);
    spec.service_account_name = spec.service_account_name.take().or(spec.service_account.take());
    spec.service_account.clone_from(&spec.service_account_name);
    canonicalize(&mut spec.overhead);
    if let Some(resources) = &mut spec.resources {
        canonicalize(&mut resources.limits);
        canonicalize(&mut resources.requests);
    }
}

fn container(container: &mut Container, host_network: bool) {
    set_default(&mut container.image_pull_policy, pull_policy(container.image.as_deref().unwrap_or_default()));
    set_default(&mut container.termination_message_path, "/dev/termination-log");
    set_default(&mut container.termination_message_policy, "File");
    clear_empty([&mut container.working_dir]);
    container.command.take_if(|list| list.is_empty());
    container.args.take_if(|list| list.is_empty());
    requirements(container.resources.get_or_insert_default());
    for port in container.ports.iter_mut().flatten() {
        set_default(&mut port.protocol, "TCP");
        clear_empty([&mut port.name, &mut port.host_ip]);
        port.host_port = port.host_port.filter(|port| *port != 0).or(host_network.then_some(port.container_port));
    }
    for variable in container.env.iter_mut().flatten() {
        clear_empty([&mut variable.value]);
        variable.value_from.iter_mut().flat_map(|source| &mut source.field_ref).for_each(field_selector);
    }
    for mount in container.volume_mounts.iter_mut().flatten() {
        clear_empty([&mut mount.sub_path, &mut mount.sub_path_expr]);
    }
    let probes = [&mut container.liveness_probe, &mut container.readiness_probe, &mut container.startup_probe];
    probes.into_iter().flatten().for_each(probe);
    let hooks = container.lifecycle.iter_mut().flat_map(|hooks| [&mut hooks.post_start, &mut hooks.pre_stop]);
    hooks.flatten().flat_map(|hook| &mut hook.http_get).for_each(http_get);
}

/// `Always` for the tag `latest`, which an image with neither tag nor digest has.
fn pull_policy(image: &str) -> &'static str {
    let (name, digest) = image.split_once('@').map_or((image, None), |(name, digest)| (name, Some(digest)));
    let last_part = name.rsplit('/').next().unwrap_or_default();
    let tag = last_part.split_once(':').map(|(_, tag)| tag).or(digest.is_none().then_some("latest"));
    if tag == Some("latest") && !image.is_empty() { "Always" } else { "IfNotPresent" }
}

fn requirements(resources: &mut ResourceRequirements) {
    canonicalize(&mut resources.limits);
    canonicalize(&mut resources.requests);
    for (name, limit) in resources.limits.iter().flatten() {
        resources.requests.get_or_insert_default().entry(name.clone()).or_insert_with(|| limit.clone());
    }
}

/// If a pod has pod-level limits, its pod-level requests default to its containers' requests, or else to those limits.
fn pod_level_requests(pod: &mut Pod) {
    let requested = [CPU, MEMORY].map(|name| {
        let is_requested = pod.all_containers().any(|container| container_request(container, name).is_some());
        is_requested.then(|| (name, peak(pod, |container| container_request(container, name))))
    });
    let Some(resources) = pod.spec.as_mut().and_then(|spec| spec.resources.as_mut()) else { return };
    if resources.limits.is_some() {
        for (name, amount) in requested.into_iter().flatten() {
            resources.requests.get_or_insert_default().entry(name.to_owned()).or_insert(amount.into());
        }
        requirements(resources);
    }
}

fn canonicalize(list: &mut Option<ResourceList>) {
    list.take_if(|list| list.is_empty());
    for amount in list.iter_mut().flat_map(|list| list.values_mut()) {
        if let Ok(parsed) = Quantity::try_from(&*amount) {
            *amount = parsed.rounded_to_milli().into();
        }
    }
}

fn probe(probe: &mut Probe) {
    for (setting, default) in [
        (&mut probe.timeout_seconds, 1),
        (&mut probe.period_seconds, 10),
        (&mut probe.success_threshold, 1),
        (&mut probe.failure_threshold, 3),
    ] {
        *setting = setting.filter(|value| *value != 0).or(Some(default));
    }
    probe.http_get.iter_mut().for_each(http_get);
    if let Some(tcp) = &mut probe.tcp_socket {
        clear_empty([&mut tcp.host]);
    }
    if let Some(grpc) = &mut probe.grpc {
        grpc.service.get_or_insert_default();
    }
}

fn http_get(action: &mut HTTPGetAction) {
    set_default(&mut action.path, "/");
    set_default(&mut action.scheme, "HTTP");
    clear_empty([&mut action.host]);
}

fn volume(volume: &mut Volume) {
    if *volume == (Volume { name: volume.name.clone(), ..Volume::default() }) {
        volume.empty_dir.get_or_insert_default();
    }
    if let Some(source) = &mut volume.empty_dir {
        clear_empty([&mut source.medium]);
    }
    if let Some(source) = &mut volume.host_path {
        source.type_.get_or_insert_default();
    }
    if let Some(source) = &mut volume.config_map {
        source.default_mode.get_or_insert(FILE_MODE);
        source.items.take_if(|items| items.is_empty());
    }
    if let Some(source) = &mut volume.secret {
        source.default_mode.get_or_insert(FILE_MODE);
        source.items.take_if(|items| items.is_empty());
    }
    if let Some(source) = &mut volume.downward_api {
        source.default_mode.get_or_insert(FILE_MODE);
        downward_files(&mut source.items);
    }
    if let Some(projected) = &mut volume.projected {
        projected.default_mode.get_or_insert(FILE_MODE);
        for source in projected.sources.iter_mut().flatten() {
            if let Some(downward) = &mut source.downward_api {
                downward_files(&mut downward.items);
            }
            if let Some(token) = &mut source.service_account_token {
                token.expiration_seconds.get_or_insert(3600);
            }
        }
    }
}

fn downward_files(files: &mut Option<Vec<DownwardAPIVolumeFile>>) {
    files.iter_mut().flatten().flat_map(|file| &mut file.field_ref).for_each(field_selector);
}

fn field_selector(selector: &mut ObjectFieldSelector) {
    set_default(&mut selector.api_version, "v1");
}

fn set_default(field: &mut Option<String>, default: &str) {
    if field.as_deref().is_none_or(str::is_empty) {
        *field = Some(default.to_owned());
    }
}

fn clear_empty<const N: usize>(fields: [&mut Option<String>; N]) {
    for field in fields {
        field.take_if(|text| text.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn defaulted(spec: Value) -> Value {
        let mut pod = serde_json::from_value(json!({"spec": spec})).unwrap();
        apply_defaults(&mut pod);
        serde_json::to_value(pod.spec).unwrap()
    }

    #[test]
    fn only_the_latest_tag_is_always_pulled() {
        for image in ["a", "a:latest", "host:5000/a", "a:latest@sha256:00"] {
            assert_eq!(pull_policy(image), "Always", "{image}");
        }
        for image in ["a:1", "host:5000/a:1", "a@sha256:00"] {
            assert_eq!(pull_policy(image), "IfNotPresent", "{image}");
        }
    }

    #[test]
    fn requests_default_to_limits_and_pod_level_requests_to_the_containers() {
        let spec = defaulted(json!({
            "resources": {"limits": {"cpu": "2", "memory": "1.5Gi"}},
            "containers": [{"resources": {"limits": {"cpu": "0.2501"}}}],
        }));
        assert_eq!(spec["containers"][0]["resources"]["requests"], json!({"cpu": "251m"}));
        assert_eq!(spec["resources"]["requests"], json!({"cpu": "251m", "memory": "1536Mi"}));
    }

    #[test]
    fn a_port_on_the_hosts_network_is_a_host_port() {
        let spec = defaulted(json!({"hostNetwork": true, "containers": [{"ports": [{"containerPort": 80}]}]}));
        assert_eq!(spec["containers"][0]["ports"], json!([{"containerPort": 80, "hostPort": 80, "protocol": "TCP"}]));
    }

    #[test]
    fn a_volume_of_no_kind_is_an_empty_directory() {
        assert_eq!(defaulted(json!({"volumes": [{"name": "v"}]}))["volumes"], json!([{"name": "v", "emptyDir": {}}]));
    }
}

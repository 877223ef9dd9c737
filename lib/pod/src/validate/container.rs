//! Containers: their ports, environment, probes and hooks.

use std::collections::BTreeSet;

use super::syntax::{
    DATA_KEY, DNS_LABEL, DNS_SUBDOMAIN, HEADER_NAME, NAME_PREFIX, NO_PARENT_STEP, PORT_NAME, UNPADDED, VARIABLE_NAME,
};
use super::{all_containers, downward, resources, security, volumes};
use crate::field::{Check, Field, unique};

const PROBES: [&str; 3] = ["livenessProbe", "readinessProbe", "startupProbe"];

pub(super) fn check_all(spec: &Field) {
    let containers = spec.get("containers");
    containers.fail_if(containers.is_empty(), "needs at least one container");
    unique(all_containers(spec).filter_map(|container| container.non_empty("name")));
    let volumes = volumes::by_name(spec);
    for container in all_containers(spec) {
        check(&container, spec);
        volumes::check_mounts(&container, &volumes);
    }
    for container in spec.each("initContainers") {
        if container.get("restartPolicy").text() != "Always" {
            for name in PROBES.into_iter().chain(["lifecycle"]) {
                container.forbid(name, "on an init container, unless its restartPolicy is Always");
            }
        }
        // Init containers run one at a time.
        distinct_host_ports(container.each("ports"));
    }
    let ports = || containers.items().flat_map(|container| container.each("ports"));
    distinct_host_ports(ports());
    for port in ports().filter(|_| spec.get("hostNetwork").is_true()) {
        let differs = port.get("hostPort").number() != port.get("containerPort").number();
        port.get("hostPort").fail_if(differs, "must equal containerPort when hostNetwork is true");
    }
}

fn check(container: &Field, spec: &Field) {
    container.required("name").must_be(&DNS_LABEL);
    container.required("image").must_be(&UNPADDED);
    container.get("imagePullPolicy").one_of(&["Always", "IfNotPresent", "Never"]);
    container.get("terminationMessagePolicy").one_of(&["File", "FallbackToLogsOnError"]);
    ports(&container.get("ports"));
    environment(container, spec);
    restart_rules(container);
    resources::check_container(container, spec);
    security::check_container(&container.get("securityContext"), spec);
    for (name, each) in PROBES.into_iter().filter_map(|name| Some((name, container.present(name)?))) {
        probe(&each, name == "readinessProbe");
    }
    for hook in ["postStart", "preStop"].into_iter().filter_map(|name| container.get("lifecycle").present(name)) {
        action(&hook, "sleep");
        let grace = spec.get("terminationGracePeriodSeconds").number().unwrap_or_default();
        let seconds = hook.get("sleep").get("seconds");
        if seconds.number().is_some_and(|seconds| !(0..=grace).contains(&seconds)) {
            seconds.fail(format!("must be from 0 to the pod's terminationGracePeriodSeconds, {grace}"));
        }
    }
}

fn ports(ports: &Field) {
    ports.unique_by("name");
    for port in ports.items() {
        port.get("name").must_be(&PORT_NAME);
        port.get("containerPort").within(1..=65535);
        port.get("hostPort").within(0..=65535);
        port.get("protocol").one_of(&["TCP", "UDP", "SCTP"]);
    }
}

fn distinct_host_ports<'a>(ports: impl Iterator<Item = Field<'a>>) {
    let mut taken = BTreeSet::new();
    for port in ports {
        let Some(number) = port.get("hostPort").number().filter(|number| *number != 0) else { continue };
        let is_repeat = !taken.insert((number, port.get("protocol").text(), port.get("hostIP").text()));
        port.get("hostPort").fail_if(is_repeat, format!("{number} is used twice with the same protocol and address"));
    }
}

fn restart_rules(container: &Field) {
    let (policy, rules) = (container.get("restartPolicy"), container.get("restartPolicyRules"));
    policy.one_of(&["Always", "OnFailure", "Never"]);
    policy.fail_if(policy.is_empty() && !rules.is_empty(), "is required with restartPolicyRules");
    rules.fail_if(rules.items().count() > 20, "may have at most 20 rules");
    for rule in rules.items() {
        rule.required("action").one_of(&["Restart", "RestartAllContainers"]);
        let Some(codes) = rule.required("exitCodes") else { continue };
        codes.required("operator").one_of(&["In", "NotIn"]);
        codes.get("values").fail_if(codes.each("values").count() > 255, "may have at most 255 exit codes");
    }
}

fn env_file(selector: &Field, spec: &Field) {
    selector.required("key").must_be(&VARIABLE_NAME);
    selector.required("path").must_be(&NO_PARENT_STEP);
    if let Some(name) = selector.required("volumeName") {
        let volume = spec.each("volumes").find(|volume| volume.get("name").text() == name.text());
        name.fail_if(!volume.is_some_and(|volume| volume.has("emptyDir")), "must name an emptyDir volume of the pod");
    }
}

fn environment(container: &Field, spec: &Field) {
    for variable in container.each("env") {
        variable.required("name").must_be(&VARIABLE_NAME);
        let Some(source) = variable.present("valueFrom") else { continue };
        source.fail_if(!variable.get("value").is_empty(), "may not be set together with value");
        source.exactly_one_of(&["fieldRef", "resourceFieldRef", "configMapKeyRef", "secretKeyRef", "fileKeyRef"]);
        downward::check_variable(&source);
        if let Some(selector) = source.present("fileKeyRef") {
            env_file(&selector, spec);
        }
        for selector in ["configMapKeyRef", "secretKeyRef"].into_iter().filter_map(|name| source.present(name)) {
            selector.required("name").must_be(&DNS_SUBDOMAIN);
            selector.required("key").must_be(&DATA_KEY);
        }
    }
    for source in container.each("envFrom") {
        source.get("prefix").must_be(&VARIABLE_NAME);
        source.exactly_one_of(&["configMapRef", "secretRef"]);
        for reference in ["configMapRef", "secretRef"].into_iter().filter_map(|name| source.present(name)) {
            reference.required("name").must_be(&NAME_PREFIX);
        }
    }
}

fn probe(probe: &Field, is_readiness: bool) {
    action(probe, "grpc");
    probe.get("grpc").get("port").within(1..=65535);
    for name in ["initialDelaySeconds", "timeoutSeconds", "periodSeconds", "successThreshold", "failureThreshold"] {
        probe.get(name).at_least(0);
    }
    probe.get("terminationGracePeriodSeconds").at_least(1);
    if is_readiness {
        probe.forbid("terminationGracePeriodSeconds", "on a readiness probe, which stops nothing");
    } else if probe.get("successThreshold").number().is_some_and(|threshold| threshold > 1) {
        probe.get("successThreshold").fail("must be 1 for a liveness or startup probe");
    }
}

/// Probes and hooks share three kinds of action, and each has one of its own.
fn action(action: &Field, own_kind: &'static str) {
    action.exactly_one_of(&["exec", "httpGet", "tcpSocket", own_kind]);
    if let Some(exec) = action.present("exec") {
        exec.required("command");
    }
    let http = action.get("httpGet");
    http.get("scheme").one_of(&["HTTP", "HTTPS"]);
    http.each("httpHeaders").for_each(|header| header.get("name").must_be(&HEADER_NAME));
    for port in [http.get("port"), action.get("tcpSocket").get("port")] {
        if port.number().is_some() { port.within(1..=65535) } else { port.must_be(&PORT_NAME) }
    }
}

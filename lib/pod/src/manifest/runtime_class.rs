//! Applies a RuntimeClass among the manifests to the pods that name it, as the API server's admission does.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::node::v1::RuntimeClass;

use super::{Diagnostic, Origin, Workload};
use crate::pod_ext::{HANDLER_ANNOTATION, runtime_handler};
use crate::problem::quoted;
use crate::{PodExt, apply_defaults, validate};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Declared {
    pub(super) name: String,
    pub(super) origin: Origin,
    pub(super) class: Result<RuntimeClass, Vec<Diagnostic>>,
}

/// Of two classes with one name, the later wins.
pub(super) fn apply<'a>(
    declared: impl Iterator<Item = &'a Declared>,
    workloads: &mut [Workload],
    warnings: &mut Vec<Diagnostic>,
) {
    let mut classes = BTreeMap::new();
    for each in declared {
        warnings.extend(each.class.as_ref().err().into_iter().flatten().cloned());
        if let Some(earlier) = classes.insert(each.name.as_str(), each) {
            let cause = format!("this RuntimeClass {} replaces the one at {}", quoted(&each.name), earlier.origin);
            warnings.push(Diagnostic::new(each.origin.clone(), cause));
        }
    }
    for workload in workloads {
        let Some(name) = workload.pod.pod_spec().runtime_class_name.clone() else { continue };
        let shown = quoted(&name);
        let result = match classes.get(name.as_str()) {
            Some(Declared { class: Ok(class), .. }) => admit(&mut workload.pod, class),
            Some(invalid) => Err(format!("its RuntimeClass {shown}, at {}, is invalid", invalid.origin)),
            // The pod has been through this before, and is being passed on.
            None if runtime_handler(&workload.pod).is_some() => Ok(()),
            None => Err(format!(
                "no RuntimeClass {shown} is among the manifests; add it, since there is no API server to ask"
            )),
        };
        workload.refusals.extend(result.err().map(|cause| Diagnostic::new(workload.origin.clone(), cause)));
    }
}

fn admit(pod: &mut Pod, class: &RuntimeClass) -> Result<(), String> {
    pod.metadata.annotations.get_or_insert_default().insert(HANDLER_ANNOTATION.to_owned(), class.handler.clone());
    let (spec, scheduling) = (pod.spec.get_or_insert_default(), class.scheduling.clone().unwrap_or_default());
    for (key, value) in scheduling.node_selector.unwrap_or_default() {
        if *spec.node_selector.get_or_insert_default().entry(key.clone()).or_insert_with(|| value.clone()) != value {
            return Err(format!("its nodeSelector conflicts with its RuntimeClass's for {}", quoted(&key)));
        }
    }
    for toleration in scheduling.tolerations.unwrap_or_default() {
        let tolerations = spec.tolerations.get_or_insert_default();
        if !tolerations.contains(&toleration) {
            tolerations.push(toleration);
        }
    }
    let own_overhead = std::mem::replace(&mut spec.overhead, class.overhead.clone().and_then(|it| it.pod_fixed));
    apply_defaults(pod);
    if own_overhead.is_some_and(|own| !own.is_empty() && Some(&own) != pod.pod_spec().overhead.as_ref()) {
        return Err("its overhead differs from its RuntimeClass's; leave it out".to_owned());
    }
    validate(pod).map_err(|problems| format!("its RuntimeClass makes it invalid: {problems}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::manifest::parse;

    fn workload(pod: &str, class: &str) -> Workload {
        let spec = format!("{{containers: [{{name: c, image: a}}], runtimeClassName: vm, {pod}}}");
        let text = format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: p}}, spec: {spec}}}\n---\n\
             {{apiVersion: node.k8s.io/v1, kind: RuntimeClass, {class}}}"
        );
        parse("f.yaml", format!("---\n{text}").as_bytes()).unwrap().workloads.remove(0)
    }

    #[test]
    fn a_pod_gets_the_handler_overhead_and_scheduling_of_its_class() {
        let class = "metadata: {name: vm}, handler: kata, overhead: {podFixed: {cpu: 0.25}},
                     scheduling: {nodeSelector: {vm: 'yes'}, tolerations: [{key: vm, operator: Exists}]}";
        let Workload { pod, refusals, .. } = workload("nodeSelector: {zone: a}, overhead: {cpu: 250m}", class);
        assert_eq!((runtime_handler(&pod), refusals), (Some("kata"), Vec::new()));
        let spec = pod.pod_spec();
        assert_eq!(
            json!([spec.overhead, spec.node_selector, spec.tolerations]),
            json!([{"cpu": "250m"}, {"vm": "yes", "zone": "a"}, [{"key": "vm", "operator": "Exists"}]])
        );
    }

    #[test]
    fn a_mistake_in_a_class_is_named() {
        let class = "{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: vm}, handler: kata}";
        let read = |right, wrong| parse("f.yaml", format!("---\n{}", class.replace(right, wrong)).as_bytes());
        for (right, wrong, cause) in [
            ("RuntimeClass", "Runtimeclass", "did you mean \"RuntimeClass\"?"),
            ("node.k8s.io/v1", "v1", "write \"node.k8s.io/v1\""),
        ] {
            let errors = read(right, wrong).unwrap_err().to_string();
            assert!(errors.contains(cause), "{wrong}: {errors}");
        }
        for (right, wrong, cause) in [
            ("/v1", "/v1beta1", "is read as \"node.k8s.io/v1\""),
            ("name: vm", "", "metadata.name"),
            ("name: vm", "name: My_VM", "metadata.name"),
            ("kata", "kata, overhead: {podFixed: {memory: 120m}}", "did you mean \"120Mi\"?"),
        ] {
            let warnings = read(right, wrong).unwrap().warnings;
            assert!(matches!(&warnings[..], [only] if only.to_string().contains(cause)), "{wrong}: {warnings:?}");
        }
        assert_eq!(read("node.k8s.io", "example.com").unwrap().warnings, []);
    }

    #[test]
    fn a_pod_is_refused_if_its_class_is_missing_invalid_or_in_conflict_with_it() {
        let class = |rest: &str| format!("metadata: {{name: vm}}, handler: kata, {rest}");
        for (pod, class, cause) in [
            ("", "metadata: {name: other}, handler: kata".to_owned(), "no RuntimeClass \"vm\""),
            ("", "metadata: {name: vm}".to_owned(), "is invalid"),
            ("", "metadata: {name: vm}, handler: ../runc".to_owned(), "is invalid"),
            ("", class("overhead: {podFixed: {memory: lots}}"), "invalid"),
            ("", class("overhead: {podFixed: {hugepages-2MB: 4Mi}}"), "\"2MB\" is not a page size"),
            ("", class("overhead: {podFixed: {hugepages-2Mi: 3Mi}}"), "whole number of pages"),
            ("overhead: {cpu: 1}", class(""), "overhead differs"),
            ("nodeSelector: {a: b}", class("scheduling: {nodeSelector: {a: c}}"), "conflicts"),
        ] {
            let refusals = workload(pod, &class).refusals;
            assert!(matches!(&refusals[..], [only] if only.to_string().contains(cause)), "{class}: {refusals:?}");
        }
    }
}

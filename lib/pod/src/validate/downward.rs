//! The downward API, in environment variables and in volumes.

use super::syntax::{ANNOTATION_KEY, QUALIFIED_NAME};
use crate::Quantity;
use crate::field::{Check, Field};

const LIMITS: [&str; 3] = ["limits.cpu", "limits.memory", "limits.ephemeral-storage"];
const REQUESTS: [&str; 3] = ["requests.cpu", "requests.memory", "requests.ephemeral-storage"];
const CPU_DIVISORS: [&str; 2] = ["1m", "1"];
const BYTE_DIVISORS: [&str; 13] = ["1", "1k", "1M", "1G", "1T", "1P", "1E", "1Ki", "1Mi", "1Gi", "1Ti", "1Pi", "1Ei"];

const IDENTITY: &[&str] = &["metadata.name", "metadata.namespace", "metadata.uid"];

pub(super) fn check_variable(source: &Field) {
    let addresses = ["status.hostIP", "status.hostIPs", "status.podIP", "status.podIPs"];
    check(source, &[IDENTITY, &["spec.nodeName", "spec.serviceAccountName"], &addresses].concat());
}

pub(super) fn check_file(file: &Field) {
    file.exactly_one_of(&["fieldRef", "resourceFieldRef"]);
    check(file, &[IDENTITY, &["metadata.labels", "metadata.annotations"]].concat());
    if let Some(selector) = file.present("resourceFieldRef") {
        selector.required("containerName");
    }
}

fn check(source: &Field, fields: &[&str]) {
    if let Some(selector) = source.present("fieldRef") {
        selector.get("apiVersion").one_of(&["v1"]);
        if let Some(path) = selector.required("fieldPath") {
            match path.text().strip_suffix("']").and_then(|path| path.split_once("['")) {
                Some(("metadata.labels", key)) => path.check_text(key, &QUALIFIED_NAME),
                Some(("metadata.annotations", key)) => path.check_text(key, &ANNOTATION_KEY),
                // The name that `spec.nodeName` once had.
                None if path.text() == "spec.host" && fields.contains(&"spec.nodeName") => {}
                _ => path.one_of(&[fields, &["metadata.labels['KEY']", "metadata.annotations['KEY']"]].concat()),
            }
        }
    }
    let Some(selector) = source.present("resourceFieldRef") else { return };
    let Some(resource) = selector.required("resource") else { return };
    if !["limits.hugepages-", "requests.hugepages-"].iter().any(|prefix| resource.text().starts_with(prefix)) {
        resource.one_of(&[LIMITS, REQUESTS].concat());
    }
    let Some(divisor) = selector.present("divisor") else { return };
    let allowed: &[&str] = if resource.text().ends_with(".cpu") { &CPU_DIVISORS } else { &BYTE_DIVISORS };
    match divisor.text().parse::<Quantity>() {
        Ok(amount) if amount.is_zero() || allowed.contains(&amount.to_string().as_str()) => {}
        Ok(_) => divisor.one_of(allowed),
        Err(error) => divisor.fail(error.to_string()),
    }
}

//! The host's huge pages, and how many of them a pod and its containers may use.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};
use mesolet_pod::{Bytes, PodExt, Quantity, requests};

const POOLS: &str = "/sys/kernel/mm/hugepages";
const RESOURCE_PREFIX: &str = "hugepages-";

/// An amount of memory for each page size.
pub(crate) type BySize = BTreeMap<Bytes, Bytes>;

/// The memory in each of the host's pools, by the name of its resource, such as `hugepages-2Mi`. A pool may be empty.
pub(crate) fn capacity() -> BTreeMap<String, Quantity> {
    let named = |(size, total): (Bytes, Bytes)| (format!("{RESOURCE_PREFIX}{size}"), Quantity::from_bytes(total.0));
    pools(Path::new(POOLS)).into_iter().map(named).collect()
}

/// The memory that the pools take from all other use.
pub(crate) fn total() -> Bytes {
    Bytes(pools(Path::new(POOLS)).values().map(|total| total.0).sum())
}

fn pools(dir: &Path) -> BySize {
    let pool = |entry: fs::DirEntry| {
        let kibibytes: u64 =
            entry.file_name().to_str()?.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        let pages: u64 = fs::read_to_string(entry.path().join("nr_hugepages")).ok()?.trim().parse().ok()?;
        Some((Bytes(kibibytes << 10), Bytes(pages * (kibibytes << 10))))
    };
    fs::read_dir(dir).into_iter().flatten().flatten().filter_map(pool).collect()
}

/// The page sizes that the pod or any of its containers names, each with the name of its resource.
pub(crate) fn requested_sizes(pod: &Pod) -> BTreeMap<Bytes, &str> {
    let own = pod.all_containers().flat_map(|container| &container.resources).chain(&pod.pod_spec().resources);
    let lists = own.flat_map(|ResourceRequirements { limits, requests, .. }| limits.iter().chain(requests));
    let names = lists.chain(&pod.pod_spec().overhead).flat_map(BTreeMap::keys);
    names.filter_map(|name| Some((name.strip_prefix(RESOURCE_PREFIX)?.parse().ok()?, name.as_str()))).collect()
}

pub(crate) fn pod_limits(pod: &Pod) -> BySize {
    limits(pools(Path::new(POOLS)), pod, |name| Some(requests::pod_request(pod, name)))
}

pub(crate) fn container_limits(pod: &Pod, container: &Container) -> BySize {
    limits(pools(Path::new(POOLS)), pod, |name| container_limit(pod, container, name))
}

fn container_limit(pod: &Pod, container: &Container, name: &str) -> Option<Quantity> {
    requests::container_limit(container, name).or_else(|| requests::pod_level_limit(pod, name))
}

/// A size that is not asked for has a limit of zero, so that no pod can take the pages that another was promised.
fn limits(pools: BySize, pod: &Pod, amount: impl Fn(&str) -> Option<Quantity>) -> BySize {
    let requested = requested_sizes(pod);
    let limit = |size| requested.get(&size).and_then(|name| amount(name)).unwrap_or_default().bytes();
    pools.into_keys().map(|size| (size, limit(size))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const SMALL: Bytes = Bytes(2 << 20);
    const LARGE: Bytes = Bytes(1 << 30);

    #[test]
    fn pools_are_read_in_bytes_and_an_empty_one_is_listed() {
        let dir = tempfile::tempdir().unwrap();
        for (pool, pages) in [("hugepages-2048kB", "3\n"), ("hugepages-1048576kB", "0\n"), ("other", "1\n")] {
            fs::create_dir(dir.path().join(pool)).unwrap();
            fs::write(dir.path().join(pool).join("nr_hugepages"), pages).unwrap();
        }
        assert_eq!(pools(dir.path()), [(SMALL, Bytes(6 << 20)), (LARGE, Bytes(0))].into());
        assert_eq!([SMALL, LARGE, Bytes(64 << 10)].map(|size| size.to_string()), ["2Mi", "1Gi", "64Ki"]);
    }

    #[test]
    fn a_container_has_its_own_limit_or_the_pods_and_no_pages_of_another_size() {
        let spec = json!({
            "resources": {"limits": {"hugepages-2Mi": "8Mi"}},
            "containers": [{"resources": {"limits": {"hugepages-2Mi": "4Mi"}}}, {}],
        });
        let pod: Pod = serde_json::from_value(json!({"spec": spec})).unwrap();
        let of = |index: usize| {
            let pools = [SMALL, LARGE].map(|size| (size, LARGE)).into();
            Vec::from_iter(
                limits(pools, &pod, |name| container_limit(&pod, &pod.containers()[index], name)).into_values(),
            )
        };
        assert_eq!([of(0), of(1)], [[Bytes(4 << 20), Bytes(0)], [Bytes(8 << 20), Bytes(0)]]);
    }
}

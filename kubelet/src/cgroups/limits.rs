//! The weights and limits of the tree, a pod and a container. Pure.

use k8s_openapi::api::core::v1::{Container, Pod};
use mesolet_config::CgroupConfig;
use mesolet_pod::requests::{self, CPU, MEMORY};
use mesolet_pod::{Bytes, Millicpus, PodExt, QosClass, Quantity, is_sidecar};
use mesolet_runtime::{CpuQuota, Resources};

use crate::{MachineInfo, huge_pages};

const MIN_SHARES: u64 = 2;
const MAX_SHARES: u64 = 1 << 18;
/// This is also the kernel's default `cpu.shares`, which the tree's sibling cgroups have.
const SHARES_PER_CPU: u64 = 1024;
const MIN_QUOTA_MICROS: u64 = 1000;
const GUARANTEED_OOM_SCORE: i32 = -997;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Limits {
    /// For cgroup v1.
    pub(super) shares: u64,
    /// For cgroup v2.
    pub(super) weight: u64,
    pub(super) quota: Option<CpuQuota>,
    pub(super) memory: Option<Bytes>,
    pub(super) processes: Option<u64>,
}

impl Limits {
    /// Inside the tree, v1's range is mapped onto v2's, as in the upstream kubelet.
    pub(super) fn with_cpu_weight(cpus: Millicpus) -> Self {
        let shares = shares(cpus);
        let weight = 1 + (shares - MIN_SHARES) * 9999 / (MAX_SHARES - MIN_SHARES);
        Self { shares, weight, quota: None, memory: None, processes: None }
    }

    /// The tree's siblings keep the default weight (1024 on v1, 100 on v2), so the tree's is set as a ratio to that.
    pub(super) fn of_tree(machine: &MachineInfo, settings: &CgroupConfig) -> Self {
        let shares = match machine.allocated {
            None => shares(machine.allocatable.cpus),
            Some(allocated) => {
                let all = machine.capacity.cpus.0;
                let reserved = all.saturating_sub(machine.allocatable.cpus.0);
                let pods = allocated.cpus.0.saturating_sub(reserved).min(all);
                // The rest includes the node's own daemons, which must never be starved.
                let rest = (all - pods).max(all / 20).max(1);
                (pods.saturating_mul(SHARES_PER_CPU) / rest).clamp(MIN_SHARES, MAX_SHARES)
            }
        };
        let weight = (shares * 100 / SHARES_PER_CPU).clamp(1, 10_000);
        Self { shares, weight, quota: None, memory: memory_ceiling(machine, settings), processes: None }
    }

    pub(super) fn of_burstable(pods: &[&Pod]) -> Self {
        let burstable = pods.iter().filter(|pod| QosClass::of(pod) == QosClass::Burstable);
        Self::with_cpu_weight(burstable.map(|pod| requests::pod_request(pod, CPU)).sum::<Quantity>().millicpus())
    }

    pub(super) fn of_pod(pod: &Pod, settings: &CgroupConfig) -> Self {
        let limit = |resource, default: Quantity| {
            let implicit_limit = || settings.contain_pods.then(|| requests_as_limit(pod, resource).unwrap_or(default));
            requests::pod_limit(pod, resource).or_else(implicit_limit).filter(|limit| !limit.is_zero())
        };
        Self {
            quota: quota(limit(CPU, Quantity::from_milli(settings.contain_cpu.0)), settings),
            memory: limit(MEMORY, Quantity::from_bytes(settings.contain_memory.0)).map(Quantity::bytes),
            processes: settings.pod_max_pids.and_then(|limit| u64::try_from(limit).ok()).filter(|limit| *limit > 0),
            ..Self::with_cpu_weight(requests::pod_request(pod, CPU).millicpus())
        }
    }
}

/// The most memory that all pods together may use. `None` until the machine's memory is known.
pub(crate) fn memory_ceiling(machine: &MachineInfo, config: &CgroupConfig) -> Option<Bytes> {
    config.pods_memory_ceiling.into_iter().chain([machine.allocatable.memory]).filter(|bytes| bytes.0 > 0).min()
}

/// The pod's limit if each absent limit equalled its request. `None` if the pod requests nothing.
fn requests_as_limit(pod: &Pod, resource: &str) -> Option<Quantity> {
    let mut spec = pod.pod_spec().clone();
    let containers = spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten());
    for resources in containers.filter_map(|container| container.resources.as_mut()) {
        if let Some(request) = resources.requests.as_ref().and_then(|requests| requests.get(resource)) {
            resources.limits.get_or_insert_default().entry(resource.to_owned()).or_insert_with(|| request.clone());
        }
    }
    let declared = requests::declared_limit(&Pod { spec: Some(spec), ..Pod::default() }, resource);
    Some(declared.unwrap_or_default().max(requests::pod_request(pod, resource))).filter(|limit| !limit.is_zero())
}

/// Shares, limits and the OOM score of one container. `capacity` is the node's memory.
pub(crate) fn of_container(pod: &Pod, container: &Container, capacity: Bytes, settings: &CgroupConfig) -> Resources {
    let non_zero = |amount: Option<Quantity>| amount.filter(|amount| !amount.is_zero());
    let limit = |resource| {
        // A pod-level request is shared by the containers, so their own requests do not become limits.
        let contain = settings.contain_pods && requests::pod_level_request(pod, resource).is_none();
        non_zero(requests::container_limit(container, resource))
            .or_else(|| non_zero(requests::pod_level_limit(pod, resource)))
            .or_else(|| non_zero(requests::container_request(container, resource)).filter(|_| contain))
    };
    Resources {
        cpu_shares: shares(requests::container_request(container, CPU).or(limit(CPU)).unwrap_or_default().millicpus()),
        cpu_quota: quota(limit(CPU), settings),
        memory_limit: limit(MEMORY).map(Quantity::bytes),
        huge_page_limits: huge_pages::container_limits(pod, container),
        oom_score_adj: oom_score(pod, container, capacity),
    }
}

/// What the runtime is told of the whole pod: the total of its containers, and its overhead.
pub(crate) fn of_sandbox(pod: &Pod, settings: &CgroupConfig) -> [Resources; 2] {
    let overhead = |resource| requests::overhead(pod, resource).milli();
    let net = |resource, total: Quantity| Quantity::from_milli(total.milli().saturating_sub(overhead(resource)));
    let limit = |resource| requests::pod_limit(pod, resource).map(|total| net(resource, total));
    let extra = |resource| Some(requests::overhead(pod, resource)).filter(|amount| !amount.is_zero());
    let containers = Resources {
        cpu_shares: shares(net(CPU, requests::pod_request(pod, CPU)).millicpus()),
        cpu_quota: quota(limit(CPU), settings),
        memory_limit: limit(MEMORY).map(Quantity::bytes),
        ..Resources::default()
    };
    let overhead = Resources {
        cpu_shares: extra(CPU).map_or(0, |cpus| shares(cpus.millicpus())),
        cpu_quota: quota(extra(CPU), settings),
        memory_limit: extra(MEMORY).map(Quantity::bytes),
        ..Resources::default()
    };
    [containers, overhead]
}

fn shares(cpus: Millicpus) -> u64 {
    (cpus.0.saturating_mul(SHARES_PER_CPU) / 1000).clamp(MIN_SHARES, MAX_SHARES)
}

fn quota(limit: Option<Quantity>, settings: &CgroupConfig) -> Option<CpuQuota> {
    let period_micros = u64::try_from(settings.cpu_cfs_quota_period.as_micros()).ok()?;
    let quota_micros = (limit?.milli().saturating_mul(period_micros) / 1000).max(MIN_QUOTA_MICROS);
    settings.cpu_cfs_quota.then_some(CpuQuota { quota_micros, period_micros })
}

fn oom_score(pod: &Pod, container: &Container, capacity: Bytes) -> i32 {
    match QosClass::of(pod) {
        _ if pod.pod_spec().priority_class_name.as_deref() == Some("system-node-critical") => GUARANTEED_OOM_SCORE,
        QosClass::Guaranteed => GUARANTEED_OOM_SCORE,
        QosClass::BestEffort => 1000,
        QosClass::Burstable => {
            let request = |container| requests::container_request(container, MEMORY).unwrap_or_default().whole();
            let mut own = request(container);
            // A sidecar must not be killed before the containers that it serves.
            if is_sidecar(container) && pod.init_containers().iter().any(|init| init.name == container.name) {
                own = own.max(pod.containers().iter().map(request).min().unwrap_or(0));
            }
            let claimed = pod.all_containers().map(request).fold(0, u64::saturating_add);
            let pod_level = requests::pod_level_request(pod, MEMORY).unwrap_or_default().whole();
            own = own.saturating_add(pod_level.saturating_sub(claimed) / pod.all_containers().count().max(1) as u64);
            let thousandths = (u128::from(own) * 1000 / u128::from(capacity.0.max(1))).min(1000) as i32;
            (1000 - thousandths).clamp(1000 + GUARANTEED_OOM_SCORE, 999)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::Capacity;

    fn settings(flags: &[(&str, &str)]) -> CgroupConfig {
        mesolet_config::Settings::with_flags(flags)
    }

    fn pod(spec: Value) -> Pod {
        serde_json::from_value(json!({"spec": spec})).unwrap()
    }

    fn machine(allocated: Option<u64>) -> MachineInfo {
        let with = |cpus, memory: u64| Capacity { cpus: Millicpus(cpus), memory: Bytes(memory << 20) };
        let allocated = allocated.map(|cpus| with(cpus, 0));
        MachineInfo { capacity: with(4000, 1000), allocatable: with(3900, 900), allocated }
    }

    fn resources(pod: &Pod, settings: &CgroupConfig) -> Vec<Resources> {
        pod.all_containers().map(|container| of_container(pod, container, Bytes(1000 << 20), settings)).collect()
    }

    #[test]
    fn the_trees_cpu_weight_is_the_ratio_of_its_pods_cpus_to_the_rest_of_the_machine() {
        for (allocated, shares, weight) in [
            (Some(100), 2, 1),
            (Some(2100), 1024, 100),
            (Some(3100), 3072, 300),
            (Some(4000), 19968, 1950),
            (None, 3993, 389),
        ] {
            let tree = Limits::of_tree(&machine(allocated), &settings(&[]));
            assert_eq!(
                (tree.shares, tree.weight, tree.memory),
                (shares, weight, Some(Bytes(900 << 20))),
                "{allocated:?}"
            );
        }
    }

    #[test]
    fn the_flag_lowers_the_trees_memory_ceiling() {
        let lowered = Limits::of_tree(&machine(None), &settings(&[("pods-memory-ceiling", "64Mi")]));
        assert_eq!(lowered.memory, Some(Bytes(64 << 20)));
    }

    #[test]
    fn a_pod_is_limited_only_if_all_its_containers_are_and_overhead_is_added() {
        let limited = json!({"resources": {"requests": {"cpu": "1"}, "limits": {"cpu": "2", "memory": "64Mi"}}});
        let whole = pod(json!({"containers": [limited, limited], "overhead": {"cpu": "500m", "memory": "1Mi"}}));
        let quota = Some(CpuQuota { quota_micros: 450_000, period_micros: 100_000 });
        assert_eq!(
            Limits::of_pod(&whole, &settings(&[("pod-max-pids", "9")])),
            Limits { shares: 2560, weight: 98, quota, memory: Some(Bytes(129 << 20)), processes: Some(9) }
        );
        assert_eq!(Limits::of_pod(&whole, &settings(&[("cpu-cfs-quota", "false")])).quota, None);
        let open = pod(json!({"containers": [limited, {}]}));
        assert_eq!(Limits::of_pod(&open, &settings(&[])), Limits::with_cpu_weight(Millicpus(1000)));
    }

    #[test]
    fn the_runtime_is_told_the_containers_total_and_the_overhead_apart() {
        let limited = json!({"resources": {"requests": {"cpu": "1"}, "limits": {"memory": "64Mi"}}});
        let pod = pod(json!({"containers": [limited, limited], "overhead": {"cpu": "500m", "memory": "1Mi"}}));
        let told = of_sandbox(&pod, &settings(&[])).map(|it| (it.cpu_shares, it.memory_limit));
        assert_eq!(told, [(2048, Some(Bytes(128 << 20))), (512, Some(Bytes(1 << 20)))]);
    }

    #[test]
    fn contain_pods_makes_each_absent_limit_the_request() {
        let contain = settings(&[("contain-pods", "true")]);
        let mixed = pod(json!({"containers": [
            {"resources": {"requests": {"memory": "10Mi"}, "limits": {"memory": "100Mi"}}},
            {"resources": {"requests": {"memory": "20Mi"}}},
        ]}));
        let limits = Limits::of_pod(&mixed, &contain);
        assert_eq!((limits.memory, limits.quota.unwrap().quota_micros), (Some(Bytes(120 << 20)), 10_000));
        assert_eq!(resources(&mixed, &contain)[1].memory_limit, Some(Bytes(20 << 20)));
        assert_eq!(resources(&mixed, &settings(&[]))[1].memory_limit, None);
    }

    #[test]
    fn a_container_falls_back_on_the_pods_own_limit_and_a_quota_has_a_floor() {
        let tiny = json!({"resources": {"limits": {"cpu": "1m"}}});
        let pod = pod(json!({"resources": {"limits": {"cpu": "1", "memory": "1Mi"}}, "containers": [tiny, {}]}));
        let both = resources(&pod, &settings(&[("cpu-cfs-quota-period", "50ms")]));
        let quotas: Vec<_> = both.iter().map(|one| one.cpu_quota.unwrap().quota_micros).collect();
        assert_eq!((quotas, both[1].memory_limit), (vec![1000, 50_000], Some(Bytes(1 << 20))));
    }

    #[test]
    fn oom_scores_follow_the_class_and_the_share_of_memory() {
        let asking = |memory| json!({"resources": {"requests": {"memory": memory}}});
        let exact = json!({"cpu": "1", "memory": "1Mi"});
        for (spec, scores) in [
            (json!({"containers": [{}]}), vec![1000]),
            (json!({"containers": [{}], "priorityClassName": "system-node-critical"}), vec![-997]),
            (json!({"containers": [{"resources": {"requests": exact, "limits": exact}}]}), vec![-997]),
            (json!({"containers": [{}, asking("250Mi"), asking("1Ti")]}), vec![999, 750, 3]),
            (json!({"initContainers": [{"restartPolicy": "Always"}], "containers": [asking("100Mi")]}), vec![900, 900]),
            (
                json!({"resources": {"requests": {"memory": "300Mi"}}, "containers": [asking("100Mi"), {}]}),
                vec![800, 900],
            ),
        ] {
            let found: Vec<_> = resources(&pod(spec.clone()), &settings(&[])).iter().map(|r| r.oom_score_adj).collect();
            assert_eq!(found, scores, "{spec}");
        }
    }
}

//! The settings that an executor keeps from its launch to its exit. An upgrade cannot change them, so they are read
//! from its `ExecutorInfo`.

use mesolet_contract::{ExecutorSpec, UpgradedArgs};
use mesolet_proto::resources::{CPUS, MEM, Resources, Scalar};
use mesolet_proto::v1::ExecutorInfo;

use super::resources::{KUBELET_PORT_FLAG, KubeletPort};
use crate::policy::Policy;

/// The port that the executor was given.
pub(super) fn kubelet_port(info: &ExecutorInfo) -> Option<u16> {
    info.command.as_ref()?.arguments.iter().find_map(|arg| arg.strip_prefix(KUBELET_PORT_FLAG)?.parse().ok())
}

/// The scheduler's flags, and the fetched programs, in which a new executor would differ from this one.
pub(super) fn outdated(info: &ExecutorInfo, wanted: &ExecutorSpec, policy: &Policy, port: KubeletPort) -> Vec<String> {
    let (command, resources) = (info.command.clone().unwrap_or_default(), Resources::from(&info.resources[..]));
    let port_differs = matches!(port, KubeletPort::Fixed(port) if kubelet_port(info) != Some(port));
    let grace = info.shutdown_grace_period.map(|grace| grace.to_duration());
    let others = [
        ("--kubelet-port", port_differs),
        ("--executor-cpus", resources.scalar(CPUS) != Scalar::from_milli(policy.executor_cpus.0)),
        ("--executor-memory", resources.scalar(MEM) != Scalar::from_whole(policy.executor_mem.0)),
        ("--executor-shutdown-grace-period", grace != Some(wanted.shutdown_grace)),
    ];
    let others = others.into_iter().filter(|(_, differs)| *differs).map(|(name, _)| name);
    let mut outdated = UpgradedArgs::new(&command.arguments, &wanted.args).unchangeable;
    outdated.extend(others.chain(wanted.program.helpers_missing_from(&command)).map(str::to_owned));
    outdated
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use mesolet_contract::Program;

    use super::*;

    fn spec(args: &str, grace_seconds: u64) -> ExecutorSpec {
        let args = args.split_whitespace().map(str::to_owned).collect();
        ExecutorSpec {
            program: Program::Installed("m".into()),
            args,
            shutdown_grace: Duration::from_secs(grace_seconds),
        }
    }

    fn outdated_of(args: &str, resources: &str, wanted: &ExecutorSpec, port: KubeletPort) -> String {
        let info = spec(args, 40).info(&"f".into(), 1, resources.parse::<Resources>().unwrap().to_vec());
        outdated(&info, wanted, &Policy::example(), port).join(" ")
    }

    #[test]
    fn a_port_from_the_offer_and_a_flag_that_an_upgrade_changes_need_no_restart() {
        let (args, wanted) = ("--root-dir=/a --kubelet-port=32000", spec("--root-dir=/a --suicide-timeout=0s", 40));
        assert_eq!(outdated_of(args, "cpus:0.1;mem:64;ports:[32000-32000]", &wanted, KubeletPort::FromOffer), "");
    }

    #[test]
    fn each_kind_of_fixed_setting_is_named_by_the_schedulers_flag() {
        assert_eq!(
            outdated_of("--kubelet-port=32000", "cpus:1;mem:1", &spec("--root-dir=/b", 9), KubeletPort::Fixed(9)),
            "--root-dir --kubelet-port --executor-cpus --executor-memory --executor-shutdown-grace-period"
        );
    }
}

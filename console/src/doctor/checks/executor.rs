//! Whether agents can get the executor and start it.

use mesolet_network::BRIDGE_PLUGINS;
use mesolet_runtime::{NetworkPlugin, RuntimeKind};
use mesolet_scheduler::ExecutorSource;

use crate::doctor::observed::{LaunchResult, ObservedAgent, ObservedCluster, ProbeResults, ProbeTask, ServedPrograms};
use crate::doctor::options::ClusterCheck;
use crate::doctor::report::ReportBuilder;

pub(super) fn check(
    report: &mut ReportBuilder,
    options: &ClusterCheck,
    observed: &ObservedCluster,
    agents: &[ObservedAgent],
) {
    if let ExecutorSource::Served { listen, advertise, .. } = &options.executor_source {
        let has_remote_agents = agents.iter().any(|agent| agent.ip.is_some_and(|ip| !ip.is_loopback()));
        match listen {
            Some(address) if address.ip().is_loopback() && advertise.is_none() && has_remote_agents => report.fail(
                "executor",
                format_args!("it is served on {address}, which agents on other machines do not reach"),
                "give --fetch-listen an address that they reach, or leave it out",
            ),
            Some(address) if !options.of_running_scheduler && !observed.served.has_fetch_address => report.fail(
                "executor",
                format_args!("{} is not an address of this machine", address.ip()),
                "give --fetch-listen one that is; an address behind NAT belongs in --fetch-advertise",
            ),
            _ => {}
        }
        if !options.of_running_scheduler {
            served_programs(report, options, &observed.served, has_remote_agents);
        }
    }
    let probe = match &observed.probe {
        // A refusal is a finding about the credentials or the role.
        Some(Err(error)) if matches!(error.status(), Some(400 | 401 | 403)) => None,
        None => None,
        Some(Err(error)) => {
            report.unknown("executor", format_args!("the probe was cut short: {error}"), "try it again");
            None
        }
        Some(Ok(probe)) => Some(probe),
    };
    for agent in agents.iter().filter(|agent| agent.active) {
        report.for_agent(&agent.name, |report| {
            match &agent.last_launch {
                Some(LaunchResult::Started) => report.ok("executor", "the scheduler's last one started"),
                Some(LaunchResult::Failed { message }) => {
                    report.fail(
                        "executor",
                        format_args!("the scheduler's last one did not start: {message}"),
                        fix(options),
                    );
                }
                None if probe.is_some() => {}
                None => report.unknown(
                    "executor",
                    "none has been started there",
                    "give --probe, which fetches it in a short task on each agent, and checks that node",
                ),
            }
            if let Some(probe) = probe {
                probe_task(report, options, probe, agent);
            }
        });
    }
}

fn served_programs(report: &mut ReportBuilder, options: &ClusterCheck, host: &ServedPrograms, has_remote_agents: bool) {
    let (node, runtime) = (&options.node, &options.node.runtime);
    if !host.static_program && has_remote_agents {
        report.warn(
            "executor",
            "this mesolet is dynamically linked, so it runs only on agents with a C library as new as this machine's",
            "use the program of a package or of `make build`, or install it on the agents and give --executor-path",
        );
    }
    match (node.cluster && node.run_proxy && node.proxy_path.is_none(), &host.proxy) {
        (false, _) => {}
        (true, Some(path)) => report.ok("kube-proxy", format_args!("agents fetch {}", path.display())),
        (true, None) => report.warn(
            "kube-proxy",
            "this machine has none to serve, so Services work only on agents that have their own",
            "put kube-proxy on the scheduler's PATH; or give --proxy-path, or --run-proxy=false beside a DaemonSet",
        ),
    }
    let serves_plugins = node.cluster
        && runtime.runtime != Some(RuntimeKind::Cri)
        && runtime.network.network_plugin != Some(NetworkPlugin::Runtime)
        && runtime.network.cni_bin_dir.is_empty();
    if serves_plugins && host.plugins < BRIDGE_PLUGINS.len() {
        report.warn(
            "cni",
            "this machine has no CNI plugins to serve, so pods get a network only on agents that have their own",
            format_args!("put static builds of {} in /opt/cni/bin", BRIDGE_PLUGINS.join(", ")),
        );
    }
}

fn probe_task(report: &mut ReportBuilder, options: &ClusterCheck, probe: &ProbeResults, agent: &ObservedAgent) {
    let source = &probe.source;
    match probe.tasks.get(&agent.name) {
        None => report.unknown(
            "executor",
            "the probe got no offer with 0.1 cpus and 128 MiB",
            "free that much for the role, or give a longer --probe-timeout",
        ),
        Some(ProbeTask::Unfinished) => report.fail(
            "executor",
            format_args!("a task that runs mesolet from {source} did not end in time"),
            format_args!("{}; or give a longer --probe-timeout", fix(options)),
        ),
        Some(ProbeTask::Failed(cause)) => {
            report.fail("executor", format_args!("a task could not run mesolet from {source}: {cause}"), fix(options));
        }
        Some(ProbeTask::Ran(output)) => {
            report.ok("executor", format_args!("a task ran mesolet from {source}"));
            match output {
                Ok(found) => {
                    found.iter().for_each(|it| report.add(&it.check, it.status, it.message.clone(), it.fix.clone()));
                }
                Err(cause) => report.unknown(
                    "runtime",
                    format_args!("what the task found on its node cannot be read: {cause}"),
                    "run `mesolet doctor --node` there",
                ),
            }
        }
    }
}

fn fix(options: &ClusterCheck) -> &'static str {
    match options.executor_source {
        ExecutorSource::Installed(_) => "install this version of mesolet there, or leave --executor-path out",
        ExecutorSource::Served { .. } => {
            "give a --fetch-listen, and behind NAT a --fetch-advertise, that agents reach; the task's stderr in the \
             Mesos UI says more"
        }
    }
}

//! Whether agents can get the executor and start it.

use mesolet_network::{BRIDGE_PLUGINS, wants_plugins};
use mesolet_proto::acl::Acl;
use mesolet_scheduler::ExecutorSource;

use super::acls::MasterAcls;
use crate::doctor::observed::{LaunchResult, ObservedAgent, ObservedCluster, ProbeTask, ServedPrograms};
use crate::doctor::{ClusterCheck, Findings};

pub(super) fn check(report: &mut Findings, options: &ClusterCheck, observed: &ObservedCluster, acls: &MasterAcls) {
    let Some(Ok(master)) = &observed.master else { return };
    let agents = master.agents.iter();
    if let ExecutorSource::Served { listen, advertise, .. } = &options.executor_source {
        let has_remote_agents = agents.clone().any(ObservedAgent::is_remote);
        if let Some(address) = listen {
            if address.ip().is_loopback() && advertise.is_none() && has_remote_agents {
                let message = format!("it is served on {address}, which agents on other machines do not reach");
                let fix = "give --fetch-listen an address that they reach, or leave it out";
                report.fail("executor", message, fix);
            } else if !options.of_running_scheduler && !observed.served.has_fetch_address {
                let fix = "give --fetch-listen one that is; an address behind NAT belongs in --fetch-advertise";
                report.fail("executor", format!("{} is not an address of this machine", address.ip()), fix);
            }
        }
        if !options.of_running_scheduler {
            served_programs(report, options, &observed.served, has_remote_agents);
        }
    }
    // A refusal is a finding about the credentials, the ACLs or the role.
    if let Some(Err(error)) = &observed.probe
        && !matches!(error.status(), Some(400 | 401 | 403))
    {
        report.unknown("executor", format!("the probe was cut short: {error}"), "try it again");
    }
    let probe = observed.probe.iter().flatten().next();
    let fix = match options.executor_source {
        ExecutorSource::Installed(_) => "install this version of mesolet there, or leave --executor-path out",
        ExecutorSource::Served { .. } => {
            "give a --fetch-listen, and behind NAT a --fetch-advertise, that agents reach; the task's stderr in the \
             Mesos UI says more"
        }
    };
    let shows_tasks = [Acl::ViewFrameworks, Acl::ViewTasks].iter().all(|acl| acls.grants(*acl) == Some(true));
    for agent in agents.filter(|agent| agent.active && master.withholds(agent, options).is_none()) {
        report.for_agent(&agent.name, |report| {
            if let Some(LaunchResult::Failed { message }) = &agent.last_launch {
                report.fail("executor", format!("the scheduler's last one did not start: {message}"), fix);
            } else if let Some(LaunchResult::Exited) = &agent.last_launch {
                let fix = "give --probe, or read stderr in its sandbox; a fetched one cannot run if the agent's \
                           --work_dir is mounted noexec";
                report.fail("executor", "the scheduler's last one ended before it took its task", fix);
            } else if agent.last_launch.is_some() {
                report.ok("executor", "the scheduler's last one started");
            } else if probe.is_none() {
                let fix = "give --probe, which fetches it in a short task on each agent, and checks that node";
                let message = if shows_tasks { "none has been started there" } else { "the master may hide its tasks" };
                report.unknown("executor", message, fix);
            }
            if let Some(probe) = probe {
                probe_task(report, &probe.source, probe.tasks.get(&agent.name), fix);
            }
        });
    }
}

fn served_programs(report: &mut Findings, options: &ClusterCheck, host: &ServedPrograms, has_remote_agents: bool) {
    let node = &options.node;
    if !host.static_program && has_remote_agents {
        let message =
            "this mesolet is dynamically linked, so it runs only on agents with a C library as new as this machine's";
        let fix =
            "use the program of a package or of `make build`, or install it on the agents and give --executor-path";
        report.warn("executor", message, fix);
    }
    let serves_proxy = node.cluster && node.run_proxy && node.proxy_path.is_none();
    if serves_proxy && let Some(path) = &host.proxy {
        report.ok("kube-proxy", format!("agents fetch {}", path.display()));
    } else if serves_proxy {
        let message = "this machine has none to serve, so Services work only on agents that have their own";
        let fix =
            "put kube-proxy on the scheduler's PATH; or give --proxy-path, or --run-proxy=false beside a DaemonSet";
        report.warn("kube-proxy", message, fix);
    }
    if node.cluster && wants_plugins(&node.runtime) && host.plugins < BRIDGE_PLUGINS.len() {
        let message =
            "this machine has no CNI plugins to serve, so pods get a network only on agents that have their own";
        let fix = format!("put static builds of {} in /opt/cni/bin", BRIDGE_PLUGINS.join(", "));
        report.warn("cni", message, fix);
    }
}

fn probe_task(report: &mut Findings, source: &str, task: Option<&ProbeTask>, fix: &str) {
    match task {
        None => {
            let fix = "free that much for the role, or give a longer --probe-timeout";
            report.unknown("executor", "the probe got no offer with 0.1 cpus and 128 MiB", fix);
        }
        Some(ProbeTask::Unfinished) => {
            let fix = format!("{fix}; or give a longer --probe-timeout");
            report.fail("executor", format!("a task that runs mesolet from {source} did not end in time"), fix);
        }
        Some(ProbeTask::Unauthorized { .. }) => {
            report.unknown("executor", "the probe's task was not allowed to run", Acl::RunTasks.advice());
        }
        Some(ProbeTask::NotRun(cause)) => {
            let (cause, fix) = cause.split_once("; ").unwrap_or((cause, fix));
            report.fail("executor", format!("a task could not run mesolet from {source}: {cause}"), fix)
        }
        Some(ProbeTask::Failed(cause)) => {
            report.fail("executor", format!("a task could not run mesolet from {source}: {cause}"), fix)
        }
        Some(ProbeTask::Ran(output)) => {
            report.ok("executor", format!("a task ran mesolet from {source}"));
            for found in output.iter().flatten() {
                report.add(&found.check, found.status, found.message.clone(), found.fix.clone());
            }
            if let Err(cause) = output {
                let message = format!("what the task found on its node cannot be read: {cause}");
                report.unknown("runtime", message, "run `mesolet doctor --node` there");
            }
        }
    }
}

//! Whether agents can get the executor and start it.

use mesolet_network::BRIDGE_PLUGINS;
use mesolet_runtime::{Kind, NetworkPlugin};
use mesolet_scheduler::Supply;

use crate::SchedulerPlan;
use crate::facts::{Agent, Cluster, Host, Probe, Probed, Trouble};
use crate::report::Notes;

pub(super) fn judge(notes: &mut Notes, plan: &SchedulerPlan, facts: &Cluster, agents: &[Agent]) {
    if let Supply::Served { listen, advertise, .. } = &plan.supply {
        let afar = agents.iter().any(|agent| agent.ip.is_some_and(|ip| !ip.is_loopback()));
        match listen {
            Some(address) if address.ip().is_loopback() && advertise.is_none() && afar => notes.fail(
                "executor",
                format_args!("it is served on {address}, which agents on other machines do not reach"),
                "give --fetch-listen an address that they reach, or leave it out",
            ),
            Some(address) if !plan.elsewhere && !facts.host.has_fetch_address => notes.fail(
                "executor",
                format_args!("{} is not an address of this machine", address.ip()),
                "give --fetch-listen one that is; an address behind NAT belongs in --fetch-advertise",
            ),
            _ => {}
        }
        if !plan.elsewhere {
            served_programs(notes, plan, &facts.host, afar);
        }
    }
    let probe = match &facts.probe {
        // A refusal is a finding about the credentials or the role.
        Some(Err(Trouble { status: Some(400 | 401 | 403), .. })) | None => None,
        Some(Err(trouble)) => {
            notes.unknown("executor", format_args!("the probe was cut short: {}", trouble.cause), "try it again");
            None
        }
        Some(Ok(probe)) => Some(probe),
    };
    for agent in agents.iter().filter(|agent| agent.active) {
        notes.about(&agent.name, |notes| {
            match &agent.last_launch {
                Some(Ok(())) => notes.ok("executor", "the scheduler's last one started"),
                Some(Err(cause)) => {
                    notes.fail("executor", format_args!("the scheduler's last one did not start: {cause}"), fix(plan));
                }
                None if probe.is_some() => {}
                None => notes.unknown(
                    "executor",
                    "none has been started there",
                    "give --probe, which fetches it in a short task on each agent, and checks that node",
                ),
            }
            probe.into_iter().for_each(|probe| probed(notes, plan, probe, agent));
        });
    }
}

fn served_programs(notes: &mut Notes, plan: &SchedulerPlan, host: &Host, afar: bool) {
    let (node, runtime) = (&plan.node, &plan.node.runtime);
    if !host.static_program && afar {
        notes.warn(
            "executor",
            "this mesolet is dynamically linked, so it runs only on agents with a C library as new as this machine's",
            "use the program of a package or of `make build`, or install it on the agents and give --executor-path",
        );
    }
    match (node.cluster && node.run_proxy && node.proxy_path.is_none(), &host.proxy) {
        (false, _) => {}
        (true, Some(path)) => notes.ok("kube-proxy", format_args!("agents fetch {}", path.display())),
        (true, None) => notes.warn(
            "kube-proxy",
            "this machine has none to serve, so Services work only on agents that have their own",
            "put kube-proxy on the scheduler's PATH; or give --proxy-path, or --run-proxy=false beside a DaemonSet",
        ),
    }
    let serves_plugins = node.cluster
        && runtime.runtime != Some(Kind::Cri)
        && runtime.network.network_plugin != Some(NetworkPlugin::Runtime)
        && runtime.network.cni_bin_dir.is_empty();
    if serves_plugins && host.plugins < BRIDGE_PLUGINS.len() {
        notes.warn(
            "cni",
            "this machine has no CNI plugins to serve, so pods get a network only on agents that have their own",
            format_args!("put static builds of {} in /opt/cni/bin", BRIDGE_PLUGINS.join(", ")),
        );
    }
}

fn probed(notes: &mut Notes, plan: &SchedulerPlan, probe: &Probe, agent: &Agent) {
    let source = &probe.source;
    match probe.tasks.get(&agent.name) {
        None => notes.unknown(
            "executor",
            "the probe got no offer with 0.1 cpus and 128 MiB",
            "free that much for the role, or give a longer --probe-timeout",
        ),
        Some(Probed::Unfinished) => notes.fail(
            "executor",
            format_args!("a task that runs mesolet from {source} did not end in time"),
            format_args!("{}; or give a longer --probe-timeout", fix(plan)),
        ),
        Some(Probed::Failed(cause)) => {
            notes.fail("executor", format_args!("a task could not run mesolet from {source}: {cause}"), fix(plan));
        }
        Some(Probed::Ran(findings)) => {
            notes.ok("executor", format_args!("a task ran mesolet from {source}"));
            match findings {
                Ok(findings) => {
                    findings.iter().for_each(|it| notes.add(&it.check, it.status, it.message.clone(), it.fix.clone()));
                }
                Err(cause) => notes.unknown(
                    "runtime",
                    format_args!("what the task found on its node cannot be read: {cause}"),
                    "run `mesolet doctor --node` there",
                ),
            }
        }
    }
}

fn fix(plan: &SchedulerPlan) -> &'static str {
    match plan.supply {
        Supply::Installed(_) => "install this version of mesolet there, or leave --executor-path out",
        Supply::Served { .. } => {
            "give a --fetch-listen, and behind NAT a --fetch-advertise, that agents reach; the task's stderr in the \
             Mesos UI says more"
        }
    }
}

//! `mesolet scheduler`: wires the framework up as a service. The submodules declare its flags.

mod cluster;
mod console;
mod earlier_flags;
mod options;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::ArgMatches;
use mesolet_config::ClusterNetworkOptions;
use mesolet_console::ConsoleServer;
use mesolet_daemon::LockError;
use mesolet_kubeapi::Rate;
use mesolet_network::{keep_routes, plugins_to_serve, proxy_to_serve, wants_plugins};
use mesolet_podsource::{FileSource, ManifestScope};
use mesolet_scheduler::inspect::InspectorBackend;
use mesolet_scheduler::{Backend, Error, ExecutorSource, Framework, Service, StateDir};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

pub(crate) use self::options::{Options, flag_values};

const STATE_DIR: &str = "/var/lib/mesolet/scheduler";
const LOCK_RETRY: Duration = Duration::from_millis(200);

pub(crate) fn run(options: Options, matches: &ArgMatches) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(serve(options, options::configz(matches)));
    // A directory read that hangs on a stuck file system must not delay the exit.
    runtime.shutdown_background();
    result.map(|()| ExitCode::SUCCESS)
}

async fn serve(mut options: Options, mut configz: BTreeMap<String, String>) -> anyhow::Result<()> {
    let mut nodes = options.nodes.config();
    let advice = "cannot be the same on every agent; leave it out, and set the agent's own hostname or address";
    ensure!(nodes.executor.node.hostname_override.is_none(), "hostname-override {advice}");
    ensure!(nodes.executor.node.node_ip.is_none(), "node-ip {advice}");
    mesolet_network::cni::check_flags(&nodes.executor.runtime.network)?;
    nodes.executor.suicide_timeout = options.executor_suicide_timeout.unwrap_or(nodes.executor.suicide_timeout);
    nodes.executor.disconnect_timeout = options.executor_disconnect_timeout;
    nodes.json_logs = crate::logging::is_json();
    let mut framework = options.framework.framework("mesolet", options.master, nodes)?;
    framework.policy.unreachable_timeout = Some(options.unreachable_timeout).filter(|timeout| !timeout.is_zero());
    framework.rollout = Some(options.upgrades.into());
    options.earlier.apply(&mut framework.policy, &mut configz);

    let shutdown = crate::shutdown::on_signals()?;
    let keep_executors = options.executor_suicide_timeout.is_none();
    let cluster = options.cluster.connect(&mut framework, keep_executors).await?;
    let (inspector_backend, inspector) = InspectorBackend::with_inspector();
    let console = ConsoleServer::start(options.console.server_options(configz)?, inspector).await?;
    let mut tasks = JoinSet::new();
    let backend = if let Some(cluster) = cluster {
        set_cluster_network(&mut framework, options.network.0.clone());
        if options.install_control_plane_routes {
            let (client, owner) = (cluster.connection.client(Rate::UNLIMITED), format!("scheduler {}", framework.name));
            let (network, annotations) = (options.network.0, cluster.owner_annotations(&framework.name));
            tasks.spawn(async move { match keep_routes(client, &owner, &network, annotations).await {} });
        }
        Backend::Cluster(Box::new(cluster))
    } else {
        let state = lock(options.state_dir.get_or_insert_with(|| STATE_DIR.into()), options.leader_elect);
        let Some(state) = shutdown.run_until_cancelled(state).await else { return Ok(()) };
        Backend::Files(state?)
    };
    let mut watch = |flag: &str, path: &Path| {
        // An empty directory means "stop every pod", so a missing one is an error.
        path.metadata().with_context(|| format!("--{flag} {}", path.display()))?;
        let cache = options.state_dir.as_ref().map(|directory| directory.join(flag));
        let source = FileSource::new(path, ManifestScope::Cluster, options.file_check_frequency, cache.as_deref())?;
        let (updates, received) = mpsc::channel(1);
        tasks.spawn(source.run(updates));
        anyhow::Ok(received)
    };
    let service = Service {
        pods: options.pods.map(|path| watch("pods", &path)).transpose()?,
        static_pods: options.static_pods.map(|path| watch("static-pods", &path)).transpose()?,
        framework,
        backend,
        console: console.address.clone(),
        inspector_backend,
        lease_duration: options.leader_elect.then_some(options.leader_elect_lease_duration),
        maintenance_lead_time: options.maintenance_lead_time,
        failover_timeout: options.failover_timeout,
        shutdown_grace: options.executor_shutdown_grace_period,
    };
    Ok(service.run(shutdown).await?)
}

async fn lock(directory: &Path, stand_by: bool) -> Result<StateDir, Error> {
    let mut logged = false;
    loop {
        match StateDir::open(directory) {
            Err(Error::Locked(LockError::Held { .. })) if stand_by => {}
            result => return result,
        }
        if !std::mem::replace(&mut logged, true) {
            tracing::warn!("standing by: another scheduler holds {}", directory.display());
        }
        tokio::time::sleep(LOCK_RETRY).await;
    }
}

/// Passes the network settings to executors, and serves them kube-proxy and the CNI plugins unless they have their own.
fn set_cluster_network(framework: &mut Framework, network: ClusterNetworkOptions) {
    let runtime = &framework.node_config.executor.runtime;
    if let ExecutorSource::Served { helpers, .. } = &mut framework.executor_source {
        helpers.extend((network.run_proxy && network.proxy_path.is_none()).then(proxy_to_serve).flatten());
        helpers.extend(wants_plugins(runtime).then(plugins_to_serve).into_iter().flatten());
    }
    framework.node_config.executor.network = network;
}

//! Builds a child from its options, its environment and its checkpoint.

use std::path::Path;
use std::time::Duration;

use mesolet_config::NodeOptions;
use mesolet_contract::{EncodedKubeletConfig, ExecutorOptions, StatusUpdate, mesos_access};
use mesolet_kubelet::{Crashes, LocalNode, MachineInfo};
use mesolet_network::protected::Protection;
use mesolet_proto::v1::{TaskId, TaskState};
use tokio::sync::watch;
use tracing::{info, warn};

use super::embedded::{EmbeddedKubelet, KubeletInputs};
use super::load_balancers::Forwarding;
use super::pods::TaskPods;
use super::port::KubeletPorts;
use super::settings::CurrentSettings;
use super::unrecoverable::UnrecoverableTasks;
use super::{Child, now};
use crate::agent::Agent;
use crate::checkpoint::{Checkpoint, Recovered};
use crate::descriptors::descriptor_path;
use crate::drain::DrainWatch;
use crate::environment::Environment;
use crate::handover::{CRASH_LOOP_THRESHOLD, CRASH_WINDOW, Handover, UpgradeAttempt};
use crate::output::Outputs;
use crate::tasks::{Event, TaskPhase, TaskTable, Timeouts};
use crate::upgrade::Upgrades;
use crate::volumes::Volumes;
use crate::{Error, cluster};

/// How long an executor that has swept the node waits for the sweep task.
const WAIT_FOR_SWEEP_TASK: Duration = Duration::from_secs(10);

impl Child {
    pub(super) fn new(
        options: &ExecutorOptions,
        mut environment: Environment,
        handover: &Handover,
        sweep_status: Option<StatusUpdate>,
        ports: KubeletPorts,
    ) -> Result<Self, Error> {
        if let Some((directory, socket)) =
            handover.agent_socket_directory.zip(environment.client.domain_socket.as_mut())
        {
            *socket = descriptor_path(directory).join(socket.file_name().unwrap_or_default());
        }
        let mut fatal_error = handover.fatal_error.clone();
        let mut set_fatal_error = |cause: String| _ = fatal_error.get_or_insert(cause);
        let node = (handover.lock.is_some() && sweep_status.is_none()).then(|| open_node(options, &environment));
        let node = node.and_then(|node| node.map_err(|error| set_fatal_error(error.to_string())).ok());
        let crashes = node.as_ref().map(|node| Crashes::open(node.root_dir())).unwrap_or_default();
        let opened = node.as_ref().map(|node| Checkpoint::open(node.root_dir())).transpose();
        // With no checkpoint the tasks are unknown, so the executor exits, and Mesos ends them.
        let (checkpoint, recovered) = opened.map_err(Error::Checkpoint)?.unwrap_or_default();
        let Recovered { node: state, tasks, pods, unrecoverable } = recovered;
        // The sandbox's path may be missing in the runtime's mount namespace, so its descriptor is the fallback. That
        // is named by process ID, and not `/proc/self`, because other programs get the path.
        let sandbox = Some(environment.sandbox.clone()).filter(|path| path.is_dir());
        let sandbox = sandbox.unwrap_or_else(|| format!("/proc/{}/fd/{}", std::process::id(), handover.sandbox).into());
        let (machine, start_gate) = (watch::Sender::new(MachineInfo::default()), watch::Sender::new(None));
        let is_first = state.node_info.is_none() && pods.is_empty() && unrecoverable.is_empty();
        let cluster =
            node.as_ref().map(|it| cluster::open(options, it.root_dir(), sandbox, is_first, start_gate.subscribe()));
        let cluster = cluster.transpose().map_err(|it| set_fatal_error(format!("cannot make the node's key: {it}")));
        let (cluster, cluster_inputs) = cluster.ok().flatten().flatten().unzip();
        if !tasks.is_empty() {
            info!("recovering {} tasks", tasks.len());
        }

        let mut kubelet_settings = CurrentSettings::default();
        let saved = state.settings.as_ref();
        let settings = upgrade_settings(handover, &options.node.root_dir, saved).or_else(|| saved.cloned());
        let settings_error = settings.and_then(|it| kubelet_settings.apply(&it).err()).map(|error| error.to_string());
        // Any of these problems fails a trial, because the previous program can still read the checkpoint and run the
        // pods.
        let unreadable = unrecoverable.first().map(|id| format!("it cannot read the checkpoint of {id}"));
        if handover.upgrade.as_ref().is_some_and(UpgradeAttempt::is_trial)
            && let Some(cause) = fatal_error.clone().or(settings_error.clone()).or(unreadable)
        {
            return Err(Error::Trial(cause));
        }
        settings_error.iter().for_each(|error| warn!("{error}"));
        // If such a task is still needed, another is launched.
        let lost = unrecoverable
            .iter()
            .filter(|id| mesolet_contract::extra::is_task(id) || mesolet_contract::service::is_task(id));
        let lost = lost.map(|id| Event::Rejected(id.clone(), "its checkpoint is damaged".to_owned()));
        let events = lost.chain([Event::Tick]).collect();
        let unrecoverable = unrecoverable.into_iter().filter_map(|id| {
            let uid = id.as_str().parse::<mesolet_contract::TaskId>().ok()?.uid().clone();
            let directory = node.as_ref()?.pod_dir(&uid);
            Some((id, (uid, directory)))
        });
        let unrecoverable = UnrecoverableTasks(unrecoverable.collect());
        let root = node.as_ref().map(|node| node.root_dir().to_owned());
        let link_dir = node.as_ref().map(|node| LocalNode::volume_links_dir(node.root_dir()));
        let volumes = Volumes { sandbox: environment.sandbox.clone(), link_dir };
        let recovering = !pods.is_empty() || !unrecoverable.0.is_empty();
        let is_started = |id: &TaskId| tasks.get(id).is_some_and(|task| matches!(task.phase, TaskPhase::Started(..)));
        let (container, restarted) = (environment.container.clone(), state.node_info.is_some());
        let pods = TaskPods::new(container, volumes, checkpoint.clone(), pods, is_started, restarted);
        let mut outputs = Outputs::new(&descriptor_path(handover.sandbox), is_started);
        tasks.keys().filter(|id| is_started(id) && pods.wants_output(id)).for_each(|id| outputs.open(id));

        let (runtime, ports) = (options.runtime.clone(), watch::Sender::new(ports));
        let kubelet = match (fatal_error, node) {
            _ if sweep_status.is_some() => EmbeddedKubelet::Absent,
            (None, Some(node)) => {
                let (settings, machine, start_gate) =
                    (kubelet_settings.subscribe(), machine.subscribe(), start_gate.subscribe());
                // A supervisor of 0.1.0 ends all pods at six crashes in a minute, even if one pod caused them. Under
                // it, the kubelet starts only when one more crash would not be the sixth.
                let crash_loop_delay = crashes.time_until_fewer_than(CRASH_LOOP_THRESHOLD - 1, CRASH_WINDOW);
                let delay = if handover.supports_crash_attribution { Duration::ZERO } else { crash_loop_delay };
                let (cluster, ports) = (cluster_inputs, ports.subscribe());
                let protection = protection(options, &environment, &kubelet_settings);
                let inputs = KubeletInputs {
                    node,
                    runtime,
                    settings,
                    machine,
                    ports,
                    start_gate,
                    recovering,
                    cluster,
                    protection,
                    delay,
                };
                EmbeddedKubelet::start(inputs)
            }
            (fatal_error, node) => {
                EmbeddedKubelet::fail(fatal_error.unwrap_or_default(), node.filter(|_| recovering).zip(Some(runtime)))
            }
        };
        let idle = if options.sweep { WAIT_FOR_SWEEP_TASK } else { options.suicide_timeout };
        let disconnect = environment.recovery_timeout.map(|default| options.disconnect_timeout.unwrap_or(default));
        let (idle, shutdown) = ((!idle.is_zero()).then_some(idle), environment.shutdown_grace);
        let timeouts = Timeouts { disconnect: disconnect.unwrap_or_default(), idle, shutdown };
        let table = TaskTable::new(timeouts, uuid::Uuid::new_v4().as_u128(), now(), state.disconnected_since, tasks);
        let forwarding = cluster.as_ref().zip(root).map(|(cluster, root)| {
            Forwarding::start(&cluster.connection, &root, table.load_balancer_requests(), start_gate.subscribe())
        });
        Ok(Self {
            forwarding,
            agent: Agent::new(&environment)?,
            drain: DrainWatch::new(&environment)?,
            name_override: options.node.hostname_override.clone(),
            agent_ip: environment.agent_address.map(|address| address.ip()),
            bind_timeout: options.api_server.as_ref().map(|_| options.bind_timeout),
            cluster,
            warden_ready: false,
            upgrades: Upgrades::new(&descriptor_path(handover.sandbox), handover.upgrade.clone()),
            unrecoverable,
            crashes,
            failed: sweep_status.as_ref().is_some_and(|outcome| outcome.state == TaskState::TaskFailed),
            sweep_status,
            cleaned_up: true,
            node_info: state.node_info.clone(),
            saved_node_state: state,
            table,
            events,
            pods,
            kubelet_settings,
            checkpoint,
            outputs,
            kubelet,
            machine,
            ports,
            start_gate,
        })
    }
}

/// The settings that replace the `saved` ones: the new settings during an upgrade, and the former ones after a
/// rollback.
fn upgrade_settings(
    handover: &Handover,
    root: &Path,
    saved: Option<&EncodedKubeletConfig>,
) -> Option<EncodedKubeletConfig> {
    let attempt = handover.upgrade.as_ref()?;
    let upgrade =
        Checkpoint::pending_upgrade(root).ok().filter(|it| attempt.generation == Some(it.settings.generation))?;
    let settings = if attempt.is_trial() { upgrade.settings } else { upgrade.former_settings };
    saved.is_none_or(|saved| saved.generation <= settings.generation).then_some(settings)
}

fn protection(options: &ExecutorOptions, environment: &Environment, settings: &CurrentSettings) -> Option<Protection> {
    options.mesos_access.close_mesos.then(|| Protection {
        ports: options.mesos_access.mesos_ports.0.clone(),
        endpoints: settings.mesos_endpoints(),
        local_ports: environment.agent_address.iter().map(|address| address.port()).collect(),
        config_map: mesos_access::CONFIG_MAP,
        label: mesos_access::LABEL,
        namespaces: options.mesos_access.mesos_access_namespaces.clone(),
    })
}

fn open_node(options: &ExecutorOptions, environment: &Environment) -> std::io::Result<LocalNode> {
    // The address at which the cluster reaches the agent is the one at which it reaches the node.
    let agent_ip =
        environment.agent_address.map(|address| address.ip()).filter(|ip| !ip.is_loopback() && !ip.is_unspecified());
    let mut node =
        LocalNode::open(&NodeOptions { node_ip: options.node.node_ip.or(agent_ip), ..options.node.clone() })?;
    (node.framework, node.incarnation) = (environment.framework.to_string(), environment.executor.to_string());
    Ok(node)
}

//! Builds a child from its options, its environment and its checkpoint.

use std::collections::BTreeMap;
use std::time::Duration;

use mesolet_config::NodeOptions;
use mesolet_contract::ExecutorOptions;
use mesolet_contract::StatusUpdate;
use mesolet_kubelet::{Crashes, MachineInfo, Node};
use mesolet_proto::v1::{TaskId, TaskState};
use tokio::sync::watch;
use tracing::{info, warn};

use super::embedded::{EmbeddedKubelet, KubeletInputs};
use super::pods::TaskPods;
use super::settings::CurrentSettings;
use super::unrecoverable::UnrecoverableTasks;
use super::{Child, now, upgrading};
use crate::agent::Agent;
use crate::checkpoint::{Checkpoint, Recovered};
use crate::environment::Environment;
use crate::handover::{CRASH_LOOP, CRASH_WINDOW, Handover, UpgradeAttempt, descriptor_path};
use crate::output::Outputs;
use crate::tasks::{Task, TaskPhase, TaskTable, Timeouts};
use crate::upgrade::Upgrades;
use crate::volumes::Volumes;
use crate::{Error, cluster};

/// How long an executor that has swept the node waits for the sweep task.
const WAIT_FOR_SWEEP_TASK: Duration = Duration::from_secs(10);

impl Child {
    pub(super) fn assemble(
        options: &ExecutorOptions,
        mut environment: Environment,
        handover: &Handover,
        swept: Option<StatusUpdate>,
    ) -> Result<Self, Error> {
        if let Some((directory, socket)) =
            handover.agent_socket_directory.zip(environment.client.domain_socket.as_mut())
        {
            *socket = descriptor_path(directory).join(socket.file_name().unwrap_or_default());
        }
        let mut fatal_error = handover.fatal_error.clone();
        let mut give_up = |cause: String| _ = fatal_error.get_or_insert(cause);
        let node = handover
            .lock
            .filter(|_| swept.is_none())
            .and_then(|_| open_node(options, &environment).map_err(|error| give_up(error.to_string())).ok());
        let crashes = node.as_ref().map(|node| Crashes::open(node.root_dir())).unwrap_or_default();
        let opened = node.as_ref().map(|node| Checkpoint::open(node.root_dir())).transpose();
        // With no checkpoint the tasks are unknown, so the executor exits, and Mesos ends them.
        let opened = opened.map_err(Error::Checkpoint)?;
        let (checkpoint, Recovered { node: state, tasks, pods, unrecoverable }) =
            opened.unwrap_or_else(|| (Checkpoint::none(), Recovered::default()));
        // Other programs are given this path, so it goes through this process's descriptors only if the sandbox's real
        // path is not visible.
        let sandbox = Some(environment.sandbox.clone()).filter(|path| path.is_dir());
        let sandbox = sandbox.unwrap_or_else(|| format!("/proc/{}/fd/{}", std::process::id(), handover.sandbox).into());
        let joined = node.as_ref().map(|node| cluster::open(options, node.root_dir(), sandbox)).transpose();
        let joined = joined.map_err(|error| give_up(format!("cannot make the node's key: {error}"))).ok();
        let (cluster, services) = joined.flatten().flatten().unzip();
        if !tasks.is_empty() {
            info!("recovering {} tasks", tasks.len());
        }

        let mut kubelet_settings = CurrentSettings::default();
        let settings_for_attempt =
            |attempt| upgrading::settings_for_attempt(attempt, &options.node.root_dir, state.settings.as_ref());
        let settings = handover.upgrade.as_ref().and_then(settings_for_attempt).or_else(|| state.settings.clone());
        let refusal =
            settings.and_then(|settings| kubelet_settings.adopt(&settings).err()).map(|error| error.to_string());
        // Any of these problems fails a trial, because the previous program can still read the checkpoint and run the
        // pods.
        let unread = unrecoverable.first().map(|id| format!("it cannot read the checkpoint of {id}"));
        if handover.upgrade.as_ref().is_some_and(UpgradeAttempt::is_trial)
            && let Some(cause) = fatal_error.clone().or(refusal.clone()).or(unread)
        {
            return Err(Error::Trial(cause));
        }
        refusal.iter().for_each(|refusal| warn!("{refusal}"));
        let unrecoverable = unrecoverable.into_iter().filter_map(|id| {
            let uid = id.as_str().parse::<mesolet_contract::TaskId>().ok()?.uid().clone();
            let directory = node.as_ref()?.pod_dir(&uid);
            Some((id, (uid, directory)))
        });
        let unrecoverable = UnrecoverableTasks(unrecoverable.collect());
        let links = node.as_ref().map(|node| Node::provided_volumes(node.root_dir()));
        let volumes = Volumes::new(environment.sandbox.clone(), links);
        let recovering = !pods.is_empty() || !unrecoverable.0.is_empty();
        let mut pods = TaskPods::new(
            environment.container.clone(),
            volumes,
            pods,
            |id| is_started(&tasks, id),
            state.node_info.is_some(),
        );
        pods.recover_finished(&checkpoint);
        let mut outputs = Outputs::new(&descriptor_path(handover.sandbox), |id| is_started(&tasks, id));
        tasks.keys().filter(|id| is_started(&tasks, id) && pods.wants_output(id)).for_each(|id| outputs.open(id));

        let (machine, start_gate) = (watch::Sender::new(MachineInfo::default()), watch::Sender::new(None));
        let runtime = options.runtime.clone();
        let kubelet = match (fatal_error, node) {
            _ if swept.is_some() => EmbeddedKubelet::Absent,
            (None, Some(node)) => {
                let (settings, machine, start_gate) =
                    (kubelet_settings.subscribe(), machine.subscribe(), start_gate.subscribe());
                // A supervisor of 0.1.0 ends all pods at six crashes in a minute, also if pods caused them. So wait
                // until older crashes have left that minute.
                let risk = crashes.time_until_fewer_than(CRASH_LOOP - 1, CRASH_WINDOW);
                let delay = if handover.discounts_pod_crashes { Duration::ZERO } else { risk };
                EmbeddedKubelet::start(KubeletInputs {
                    node,
                    runtime,
                    settings,
                    machine,
                    start_gate,
                    recovering,
                    cluster: services,
                    delay,
                })
            }
            (fatal_error, node) => {
                EmbeddedKubelet::fail(fatal_error.unwrap_or_default(), node.filter(|_| recovering).zip(Some(runtime)))
            }
        };
        let timeouts = Timeouts {
            disconnect: environment
                .recovery_timeout
                .map(|own| options.disconnect_timeout.unwrap_or(own))
                .unwrap_or_default(),
            idle: Some(if options.sweep { WAIT_FOR_SWEEP_TASK } else { options.suicide_timeout })
                .filter(|timeout| !timeout.is_zero()),
            shutdown: environment.shutdown_grace,
        };
        let table = TaskTable::new(timeouts, uuid::Uuid::new_v4().as_u128(), now(), state.disconnected_since, tasks);
        Ok(Self {
            agent: Agent::new(&environment)?,
            name_override: options.node.hostname_override.clone(),
            agent_ip: environment.agent_address.map(|address| address.ip()),
            bind_timeout: options.api_server.as_ref().map(|_| options.bind_timeout),
            cluster,
            warden_ready: false,
            upgrades: Upgrades::new(&descriptor_path(handover.sandbox), handover.upgrade.clone()),
            unrecoverable,
            crashes,
            failed: swept.as_ref().is_some_and(|outcome| outcome.state == TaskState::TaskFailed),
            swept,
            cleaned_up: true,
            node_info: state.node_info.clone(),
            saved: state,
            table,
            pods,
            kubelet_settings,
            checkpoint,
            outputs,
            kubelet,
            machine,
            start_gate,
        })
    }
}

fn is_started(tasks: &BTreeMap<TaskId, Task>, id: &TaskId) -> bool {
    tasks.get(id).is_some_and(|task| matches!(task.phase, TaskPhase::Started(..)))
}

fn open_node(options: &ExecutorOptions, environment: &Environment) -> std::io::Result<Node> {
    // The address at which the cluster reaches the agent is the one at which it reaches the node.
    let agent_ip =
        environment.agent_address.map(|address| address.ip()).filter(|ip| !ip.is_loopback() && !ip.is_unspecified());
    let mut node = Node::open(&NodeOptions { node_ip: options.node.node_ip.or(agent_ip), ..options.node.clone() })?;
    (node.framework, node.incarnation) = (environment.framework.to_string(), environment.executor.to_string());
    Ok(node)
}

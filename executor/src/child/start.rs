//! Puts a child together from its flags, its environment and its checkpoint.

use std::collections::BTreeMap;
use std::time::Duration;

use mesolet_config::NodeOptions;
use mesolet_kubelet::{Crashes, MachineInfo, Node};
use mesolet_proto::v1::TaskId;
use tokio::sync::watch;
use tracing::{info, warn};

use super::embedded::{Embedded, Plan};
use super::lost::Lost;
use super::pods::Pods;
use super::settings::Configuration;
use super::{Child, now, upgrading};
use crate::agent::Agent;
use crate::checkpoint::{Checkpoint, Recovered};
use crate::environment::Environment;
use crate::handover::{Attempt, CRASH_LOOP, CRASH_WINDOW, Handover, descriptor_path};
use crate::output::Outputs;
use crate::tasks::{Life, Table, Task, Timeouts};
use crate::upgrade::Upgrades;
use crate::volumes::Volumes;
use crate::{Error, Options, cluster};

/// How long an executor that has cleared the node waits for the task that asked for it.
const WAIT_FOR_SWEEP_TASK: Duration = Duration::from_secs(10);

impl Child {
    pub(super) fn assemble(
        options: &Options,
        mut environment: Environment,
        handover: &Handover,
        swept: Option<Result<(), String>>,
    ) -> Result<Self, Error> {
        if let Some((directory, socket)) =
            handover.agent_socket_directory.zip(environment.client.domain_socket.as_mut())
        {
            *socket = descriptor_path(directory).join(socket.file_name().unwrap_or_default());
        }
        let mut fault = handover.fault.clone();
        let mut give_up = |cause: String| _ = fault.get_or_insert(cause);
        let node = handover
            .lock
            .filter(|_| swept.is_none())
            .and_then(|_| open_node(options, &environment).map_err(|error| give_up(error.to_string())).ok());
        let crashes = node.as_ref().map(|node| Crashes::open(node.root_dir())).unwrap_or_default();
        let opened = node.as_ref().map(|node| Checkpoint::open(node.root_dir())).transpose();
        // The tasks are unknown, so only the executor's end can end them.
        let opened = opened.map_err(Error::Checkpoint)?;
        let (checkpoint, Recovered { node: state, tasks, pods, lost }) =
            opened.unwrap_or_else(|| (Checkpoint::none(), Recovered::default()));
        // Other programs are given this path, so it must not go through this process's own descriptors if it can help it.
        let sandbox = Some(environment.sandbox.clone()).filter(|path| path.is_dir());
        let sandbox = sandbox.unwrap_or_else(|| format!("/proc/{}/fd/{}", std::process::id(), handover.sandbox).into());
        let joined = node.as_ref().map(|node| cluster::open(options, node.root_dir(), sandbox)).transpose();
        let joined = joined.map_err(|error| give_up(format!("cannot make the node's key: {error}"))).ok();
        let (membership, cluster) = joined.flatten().flatten().unzip();
        if !tasks.is_empty() {
            info!("taking back {} tasks", tasks.len());
        }

        let mut configuration = Configuration::default();
        let imposed = |attempt| upgrading::imposed(attempt, &options.node.root_dir, state.settings.as_ref());
        let settings = handover.upgrade.as_ref().and_then(imposed).or_else(|| state.settings.clone());
        let refusal = settings.and_then(|settings| configuration.adopt(&settings).err()).map(|error| error.to_string());
        // What the earlier child could read and run, it will again.
        let unread = lost.first().map(|id| format!("it cannot read the checkpoint of {id}"));
        if handover.upgrade.as_ref().is_some_and(Attempt::is_trial)
            && let Some(cause) = fault.clone().or(refusal.clone()).or(unread)
        {
            return Err(Error::Trial(cause));
        }
        refusal.iter().for_each(|refusal| warn!("{refusal}"));
        let lost = lost.into_iter().filter_map(|id| {
            let uid = id.as_str().parse::<mesolet_contract::TaskId>().ok()?.uid().clone();
            let directory = node.as_ref()?.pod_dir(&uid);
            Some((id, (uid, directory)))
        });
        let lost = Lost(lost.collect());
        let links = node.as_ref().map(|node| Node::provided_volumes(node.root_dir()));
        let volumes = Volumes::new(environment.sandbox.clone(), links);
        let recovering = !pods.is_empty() || !lost.0.is_empty();
        let mut pods = Pods::new(
            environment.container.clone(),
            volumes,
            pods,
            |id| is_started(&tasks, id),
            state.placement.is_some(),
        );
        pods.recover_finished(&checkpoint);
        let mut outputs = Outputs::new(&descriptor_path(handover.sandbox), |id| is_started(&tasks, id));
        tasks.keys().filter(|id| is_started(&tasks, id) && pods.wants_output(id)).for_each(|id| outputs.open(id));

        let (machine, go) = (watch::Sender::new(MachineInfo::default()), watch::Sender::new(None));
        let runtime = options.runtime.clone();
        let kubelet = match (fault, node) {
            _ if swept.is_some() => Embedded::Absent,
            (None, Some(node)) => {
                let (settings, machine, go) = (configuration.subscribe(), machine.subscribe(), go.subscribe());
                // A supervisor of 0.1.0 ends all pods at six crashes in a minute, also if pods caused them. So wait
                // until older crashes have left that minute.
                let risk = crashes.time_until_fewer_than(CRASH_LOOP - 1, CRASH_WINDOW);
                let delay = if handover.hears_blame { Duration::ZERO } else { risk };
                Embedded::start(Plan { node, runtime, settings, machine, go, recovering, cluster, delay })
            }
            (fault, node) => Embedded::fail(fault.unwrap_or_default(), node.filter(|_| recovering).zip(Some(runtime))),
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
        let table = Table::new(timeouts, uuid::Uuid::new_v4().as_u128(), now(), state.disconnected_since, tasks);
        Ok(Self {
            agent: Agent::new(&environment)?,
            name_override: options.node.hostname_override.clone(),
            agent_ip: environment.agent_address.map(|address| address.ip()),
            bind_timeout: options.api_server.as_ref().map(|_| options.bind_timeout),
            membership,
            guarded: false,
            upgrades: Upgrades::new(&descriptor_path(handover.sandbox), handover.upgrade.clone()),
            lost,
            crashes,
            failed: matches!(swept, Some(Err(_))),
            swept,
            cleared: true,
            placement: state.placement.clone(),
            saved: state,
            table,
            pods,
            configuration,
            checkpoint,
            outputs,
            kubelet,
            machine,
            go,
        })
    }
}

fn is_started(tasks: &BTreeMap<TaskId, Task>, id: &TaskId) -> bool {
    tasks.get(id).is_some_and(|task| matches!(task.life, Life::Started(..)))
}

fn open_node(options: &Options, environment: &Environment) -> std::io::Result<Node> {
    // The address at which the cluster reaches the agent is the one at which it reaches the node.
    let agent_ip =
        environment.agent_address.map(|address| address.ip()).filter(|ip| !ip.is_loopback() && !ip.is_unspecified());
    let mut node = Node::open(&NodeOptions { node_ip: options.node.node_ip.or(agent_ip), ..options.node.clone() })?;
    (node.framework, node.incarnation) = (environment.framework.to_string(), environment.executor.to_string());
    Ok(node)
}

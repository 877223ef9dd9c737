//! `mesolet local up`: starts every host and part that is not running.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use mesolet_controlplane::{ControlPlane, EtcdMember, Members};
use mesolet_daemon::atomic_file;
use mesolet_proto::client::{MasterClient, Settings};
use mesolet_proto::detect::Masters;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::api::{AdminClient, NodeReadiness};
use super::host::{ClusterHost, Part};
use super::parts::{self, PartBuilder};
use super::spec::{AgentRuntime, CONTROL, ClusterSpec, PartFlag, UpOptions};
use super::wait::{self, WaitState};
use super::{LocalCluster, OWN_ENTRIES, OnProgress, ProgressKind, images, network, programs};
use crate::Error;
use crate::error::Result;
use crate::store::{Durability, RecordStore};

/// `up` gives up at this many failures of one part. A part may fail once or twice while its dependencies start.
const MAX_FAILURES: u32 = 3;
const MASTER_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the parts must stay up after `--arg` changes. One that refuses a flag exits at once, and not all of them
/// have a health check.
const MIN_UPTIME: Duration = Duration::from_secs(3);

impl LocalCluster {
    /// Returns when pods can run. If it fails or is interrupted, a cluster that was down is down again.
    /// If it fails, one that was running goes back to its earlier `--arg` flags.
    pub async fn up(&self, options: &UpOptions, progress: OnProgress<'_>, stop: &CancellationToken) -> Result<()> {
        super::require_root()?;
        let fresh = ClusterSpec::new(format!("{:08x}", fastrand::u32(..)), options, installed_runtime());
        if !self.spec_file().exists() {
            // Check before anything is written, so that a refused `up` leaves no directory.
            self.check_unused()?;
            preflight(&fresh.with_options(options, false)?, true).await?;
        }
        let store = RecordStore::open(self.dir.join("state"))?;
        let stored: Option<ClusterSpec> = store.load("cluster")?;
        let earlier = stored.as_ref().unwrap_or(&fresh).clone();
        let running = self.host(CONTROL).is_up();
        let mut spec = earlier.with_options(options, running)?;
        if stored.is_some() {
            preflight(&spec, !running).await?;
        }
        if !running {
            self.remove_hosts(&earlier).await?;
        } else if let Some(scheduler) = self.host(CONTROL).parts()?.get("scheduler")
            && !scheduler.environment.contains_key(parts::USERS_VARIABLE)
        {
            // The parts were started by an earlier release, whose ports answered everyone. The master, agents and
            // scheduler are about to restart with access settings that its binary does not know.
            self.copy_binary()?;
        }
        store.save("cluster", &spec, Durability::Synced)?;

        let starting = async {
            if !running {
                self.start_control(&mut spec, &store, progress).await?;
            }
            let start = Startup::new(self, &spec, progress)?;
            start.start_all().await?;
            if running && spec.args != earlier.args { start.wait_for_min_uptime().await } else { Ok(()) }
        };
        let result = stop.run_until_cancelled(starting).await.unwrap_or(Err(Error::Interrupted));
        let Err(error) = result else { return Ok(()) };
        // The new `--arg` flags may be the cause, and would fail the next `up` too.
        let restored = ClusterSpec { args: args_to_restore(&error, &earlier, &spec), ..spec.clone() };
        store.save("cluster", &restored, Durability::Synced)?;
        if !running {
            progress(ProgressKind::Step("stop"), "what was started");
            self.remove_hosts(&spec).await?;
        } else if restored.args != spec.args && !stop.is_cancelled() {
            progress(ProgressKind::Step("restore"), "the earlier --arg flags");
            let restoring = async { Startup::new(self, &restored, progress)?.start_all().await };
            if let Some(Err(error)) = stop.run_until_cancelled(restoring).await {
                progress(ProgressKind::Note, &format!("the cluster does not start with them either: {error}"));
            }
        }
        Err(error)
    }

    /// Refuses a directory with entries that `down --purge` would later mistake for the cluster's own, and remove.
    fn check_unused(&self) -> Result<()> {
        // An `up` that was killed at once leaves an empty `state`.
        let is_empty = |path: &Path| fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none());
        let is_leftover = |entry: &str| entry == "state" && is_empty(&self.dir.join(entry));
        let in_use = OWN_ENTRIES.into_iter().find(|entry| self.dir.join(entry).exists() && !is_leftover(entry));
        let Some(entry) = in_use else { return Ok(()) };
        let dir = self.dir.display();
        Err(Error::flag("dir", format!("{dir} holds no cluster, yet has a `{entry}`; choose an empty directory")))
    }

    /// Makes private the directories that hold pods' volumes, logs and images, and creates the join secret in `pki`,
    /// which must exist.
    fn restrict_files(&self) -> Result<()> {
        for dir in ["hosts", "images", "etcd"].map(|name| self.dir.join(name)) {
            fs::create_dir_all(&dir).map_err(Error::at(&dir))?;
            fs::set_permissions(&dir, Permissions::from_mode(0o700)).map_err(Error::at(&dir))?;
        }
        let secret = self.dir.join(parts::JOIN_SECRET_FILE);
        if secret.exists() {
            return Ok(());
        }
        atomic_file::write(&secret, Uuid::new_v4().simple().to_string().as_bytes(), 0o600).map_err(Error::Write)
    }

    async fn start_control(&self, spec: &mut ClusterSpec, store: &RecordStore, progress: OnProgress<'_>) -> Result<()> {
        self.copy_binary()?;
        let (control, parts) = (self.host(CONTROL), PartBuilder { cluster: self, spec });
        parts.write_name_files()?;
        control.start(&self.binary(), &parts.boot_config(&control)?).await?;
        match spec.master {
            Some(_) => network::use_machine_network(spec)?,
            None => network::connect_control_host(spec, &control)?,
        }
        store.save("cluster", spec, Durability::Synced)?;
        if spec.master.is_none() && !spec.offline && network::enable_masquerading(spec)? {
            progress(ProgressKind::Note, "turned on this machine's IP forwarding, which `down` leaves on");
        }
        Ok(())
    }

    /// The cluster runs its own copy, so that rebuilding or uninstalling mesolet does not affect it.
    fn copy_binary(&self) -> Result<()> {
        let (own, copy) = (Path::new("/proc/self/exe"), self.binary());
        let (dir, draft) = (self.dir.join("bin"), copy.with_extension("draft"));
        fs::create_dir_all(&dir).map_err(Error::at(&dir))?;
        _ = fs::remove_file(&draft);
        let linked = own.canonicalize().and_then(|own| fs::hard_link(own, &draft));
        let placed = linked.or_else(|_| fs::copy(own, &draft).map(drop)).and_then(|()| fs::rename(&draft, &copy));
        // `rename` does nothing if both paths are links to the same file.
        _ = fs::remove_file(&draft);
        placed.map_err(Error::at(&copy))
    }
}

/// The `--arg` flags to store after a failed `up`: the earlier ones, plus those of each new agent that did not fail.
/// An agent that has registered refuses to restart with other resources or attributes.
fn args_to_restore(error: &Error, earlier: &ClusterSpec, spec: &ClusterSpec) -> Vec<PartFlag> {
    let has_failed = |name: &str| matches!(error, Error::PartFailed { part, .. } if part == name);
    let is_new = |(host, _): (&str, &str)| !earlier.hosts().iter().any(|known| known == host);
    let kept = spec.args.iter().filter(|it| it.part.split_once('/').is_some_and(is_new) && !has_failed(&it.part));
    earlier.args.iter().chain(kept).cloned().collect()
}

fn installed_runtime() -> AgentRuntime {
    let is_installed = |runtime: &AgentRuntime| programs::find(runtime.names().daemon).is_ok();
    [AgentRuntime::Docker, AgentRuntime::Cri].into_iter().find(is_installed).unwrap_or(AgentRuntime::Docker)
}

async fn preflight(spec: &ClusterSpec, query_master: bool) -> Result<()> {
    spec.args.iter().try_for_each(|extra| spec.check_part_name(&extra.part))?;
    parts::check_installed(spec)?;
    // This query sends no credentials, so it is skipped if the master needs them.
    if let Some(master) = spec.master.as_ref().filter(|_| query_master && spec.credential_flags().is_empty()) {
        let problem = |cause| format!("{cause}; is {} a running Mesos master?", spec.redacted_master());
        count_agents(master).await.map_err(|cause| Error::flag("master", problem(cause)))?;
    }
    Ok(())
}

async fn count_agents(master: &str) -> Result<usize, Box<dyn std::error::Error>> {
    let client = MasterClient::new(master.parse::<Masters>()?, &Settings::default())?;
    let response = tokio::time::timeout(MASTER_TIMEOUT, client.agents()).await;
    Ok(response.map_err(|_| "no answer")??.agents.len())
}

/// One attempt to start the parts, in the order in which they depend on each other.
struct Startup<'a> {
    parts: PartBuilder<'a>,
    plane: ControlPlane,
    api: AdminClient,
    hosts: Vec<ClusterHost>,
    /// Each part, with its count of failures from before this attempt.
    failures_at_start: Vec<(ClusterHost, &'static str, u32)>,
    /// The hosts that were down when this attempt began, with that time.
    started_hosts: BTreeMap<String, Timestamp>,
    progress: OnProgress<'a>,
}

impl<'a> Startup<'a> {
    fn new(cluster: &'a LocalCluster, spec: &'a ClusterSpec, progress: OnProgress<'a>) -> Result<Self> {
        let parts = PartBuilder { cluster, spec };
        parts.write_name_files()?;
        let etcd = EtcdMember::on_loopback("local", spec.ports.etcd);
        let members = Members { api_server: spec.control_port(spec.ports.api_server), etcd };
        let plane = ControlPlane::prepare("mesolet-local", &cluster.dir, members)?;
        plane.write_certificate(&cluster.dir.join("pki/admin"), "admin", Some("system:masters"), &[])?;
        plane.write_kubeconfig(&cluster.kubeconfig(), "admin", Some("system:masters"))?;
        let kubeconfig = cluster.kubeconfig();
        std::os::unix::fs::chown(&kubeconfig, Some(parts::owner()), None).map_err(Error::at(&kubeconfig))?;
        cluster.restrict_files()?;
        let hosts = cluster.hosts(spec);
        let each = hosts.iter().flat_map(|host| spec.part_names(&host.name).into_iter().map(move |name| (host, name)));
        let failures_at_start = each.map(|(host, name)| (host.clone(), name, host.state(name).failures)).collect();
        let down = hosts.iter().filter(|host| !host.is_up());
        let started_hosts = down.map(|host| (host.name.clone(), Timestamp::now())).collect();
        let api = AdminClient::new(&cluster.dir, spec)?;
        Ok(Self { parts, plane, api, hosts, failures_at_start, started_hosts, progress })
    }

    async fn start_all(&self) -> Result<()> {
        let (spec, control, api) = (self.parts.spec, &self.hosts[0], &self.api);
        let start_installed =
            async |name, args| self.set_part(control, name, self.parts.installed(control, name, args)?).await;
        let report_start = |parts: &[&str], what: &str| {
            if parts.iter().any(|name| !control.state(name).running) {
                (self.progress)(ProgressKind::Step("start"), what);
            }
        };
        report_start(&["etcd", "kube-apiserver"], &format!("etcd and the API server, at {}", self.plane.url()));
        start_installed("etcd", self.plane.etcd_args()).await?;
        start_installed("kube-apiserver", self.plane.api_server_args()).await?;
        if spec.master.is_none() {
            report_start(&["master"], &format!("the local Mesos, a stand-in, at {}", spec.master_address()));
            control.mount_machine_netns()?;
            self.set_part(control, "master", self.parts.master(control)).await?;
        }
        let runtime = spec.runtime.unwrap_or(AgentRuntime::Docker);
        futures::future::try_join_all((1..self.hosts.len()).map(|index| self.start_agent(index, runtime))).await?;
        self.until("the API server", async || api.get("/readyz").await).await?;
        let addons = self.plane.addons(spec.control_port(spec.ports.dns))?;
        self.until("the API server to take the roles", async || api.apply(&addons).await).await?;

        let controllers = ["kube-controller-manager", "coredns", "scheduler"];
        report_start(&controllers, "the controller manager, CoreDNS and the scheduler");
        start_installed("kube-controller-manager", self.plane.controller_manager_args()).await?;
        self.set_part(control, "coredns", self.parts.dns(control, &self.plane)?).await?;
        self.set_part(control, "scheduler", self.parts.scheduler(control, &self.plane)?).await?;
        self.until("the scheduler", async || api.probe(&spec.scheduler_address(), "/readyz").await).await?;
        let dns = spec.control_port(spec.ports.dns_readiness).to_string();
        self.until("CoreDNS", async || api.probe(&dns, "/ready").await).await?;

        (self.progress)(ProgressKind::Step("wait"), "for the nodes");
        for object in ["serviceaccounts/default", "configmaps/kube-root-ca.crt"] {
            let path = format!("/api/v1/namespaces/default/{object}");
            self.until("the controller manager", async || api.get(&path).await).await?;
        }
        // This query sends no credentials, so it is skipped if the master needs them.
        if spec.master.is_none() && spec.credential_flags().is_empty() {
            self.until("the agents to register", async || self.agents_registered().await).await?;
        }
        self.until("the nodes", async || self.nodes_ready().await).await
    }

    async fn wait_for_min_uptime(&self) -> Result<()> {
        let states = || Vec::from_iter(self.failures_at_start.iter().map(|(host, name, _)| host.state(name)));
        let check = async || {
            let before = states();
            tokio::time::sleep(MIN_UPTIME).await;
            before.iter().all(|state| state.running) && before == states()
        };
        self.until("the parts to keep running", check).await
    }

    async fn set_part(&self, host: &ClusterHost, name: &str, part: Part) -> Result<()> {
        if let Some(old) = host.parts()?.get(name).filter(|_| host.state(name).running) {
            // `PATH` differs from shell to shell, and under `sudo`.
            if old.without_path() == part.without_path() {
                return Ok(());
            }
            (self.progress)(ProgressKind::Step("restart"), &format!("{}/{name}, whose flags have changed", host.name));
        }
        host.set_part(name, part).await
    }

    async fn start_agent(&self, index: usize, runtime: AgentRuntime) -> Result<()> {
        let PartBuilder { cluster, spec } = self.parts;
        let (host, address) = (&self.hosts[index], spec.address_of(index));
        if !host.is_up() {
            let text = format!("{}, at {address}, with its own {}", host.name, runtime.names().daemon);
            (self.progress)(ProgressKind::Step("start"), &text);
            cluster.remove_host(spec, host).await?;
            host.start(&cluster.binary(), &self.parts.boot_config(host)?).await?;
            network::connect_agent_host(spec, &self.hosts, index)?;
        }
        self.set_part(host, runtime.names().daemon, self.parts.daemon(host, runtime)?).await?;
        let is_listening = async || host.listens_on(runtime.names().socket);
        self.until(&format!("{}/{}", host.name, runtime.names().daemon), is_listening).await?;
        // Load the images before the agent first starts, so that its first pods find them.
        if !host.parts()?.contains_key("agent") {
            cluster.archives().iter().try_for_each(|archive| images::import(host, runtime, archive))?;
        }
        host.mount_machine_netns()?;
        self.set_part(host, "agent", self.parts.agent(host, index)).await
    }

    async fn agents_registered(&self) -> WaitState {
        match count_agents(&self.parts.spec.master_address()).await {
            Ok(count) if count + 1 < self.hosts.len() => WaitState::Unmet(format!("{count} have")),
            result => result.into(),
        }
    }

    /// Every local agent needs a ready Node. With an external Mesos or `--agent-selector`, any one ready Node is enough.
    async fn nodes_ready(&self) -> WaitState {
        let spec = self.parts.spec;
        let nodes = match self.api.nodes(&self.started_hosts).await {
            Ok(nodes) => nodes,
            Err(error) => return WaitState::Unmet(error.to_string()),
        };
        let has_selector = spec.args.iter().any(|extra| extra.flag.starts_with("--agent-selector"));
        let enough = match spec.master.is_none() && !has_selector {
            true => spec.hosts()[1..].iter().all(|name| nodes.get(name).is_some_and(NodeReadiness::is_started)),
            false => nodes.values().any(NodeReadiness::is_started),
        };
        let states = Vec::from_iter(nodes.iter().map(|(name, state)| format!("{name}: {}", state.detail())));
        if enough { WaitState::Met } else { WaitState::Unmet(format!("{} found; {}", nodes.len(), states.join(", "))) }
    }

    /// Waits for `check` to pass, but fails early if any part keeps failing.
    async fn until<T: Into<WaitState>>(&self, what: &str, check: impl AsyncFn() -> T) -> Result<()> {
        wait::until(what, async || {
            for (host, name, before) in &self.failures_at_start {
                let state = host.state(name);
                if state.failures >= before + MAX_FAILURES {
                    return Err(host.part_error(name, &state.last_exit.unwrap_or_default()));
                }
            }
            Ok(check().await.into())
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_failure_only_a_new_agent_that_took_its_flags_keeps_them() {
        let parse =
            |text: &&str| text.split_once('=').map(|(part, flag)| PartFlag { part: part.into(), flag: flag.into() });
        let args = |flags: &[&str]| Vec::from_iter(flags.iter().filter_map(parse));
        let base = ClusterSpec::new(String::new(), &UpOptions::default(), AgentRuntime::Cri);
        let earlier = ClusterSpec { agents: 1, args: args(&["etcd=-a"]), ..base.clone() };
        let new = args(&["scheduler=-b", "agent-1/agent=-c", "agent-2/agent=-d", "agent-3/agent=-e"]);
        let spec = ClusterSpec { agents: 3, args: new, ..base };
        let part = "agent-3/agent".to_owned();
        let error = Error::PartFailed { part, exit: String::new(), log: "log".into(), log_tail: String::new() };
        assert_eq!(args_to_restore(&error, &earlier, &spec), args(&["etcd=-a", "agent-2/agent=-d"]));
    }
}

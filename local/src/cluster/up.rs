//! Starting whatever is not running.

use std::fs;
use std::net::SocketAddrV4;
use std::path::Path;
use std::time::Duration;

use mesolet_proto::client::{MasterClient, Settings};
use mesolet_proto::detect::Masters;
use tokio_util::sync::CancellationToken;

use super::api::Api;
use super::host::{Host, Part};
use super::parts::{self, Parts};
use super::plan::{CONTROL, Extra, Plan, Runtime, Wishes};
use super::{ControlPlane, LocalCluster, OWN_ENTRIES, Progress, access, images, network, tools, wait};
use crate::Error;
use crate::store::{Outlives, Store};

/// A part may fail once or twice while what it needs is still starting.
const FAILURES_BORNE: u32 = 3;
const MASTER_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the parts must stay up after `--arg` changes. One that refuses a flag exits at once, and not all of them
/// have a health check.
const MIN_UPTIME: Duration = Duration::from_secs(3);

impl LocalCluster {
    /// Returns when pods can run. If it fails or is interrupted, a cluster that was down is down again.
    /// If it fails, one that was running goes back to its earlier `--arg` flags.
    pub async fn up(&self, wishes: &Wishes, progress: Progress<'_>, stop: &CancellationToken) -> Result<(), Error> {
        super::require_root()?;
        let fresh = Plan::new(format!("{:08x}", fastrand::u32(..)), wishes, installed_runtime());
        if !self.plan_file().exists() {
            // Before anything is written.
            self.check_unused()?;
            check(&fresh.amended(wishes, false)?, true).await?;
        }
        let store = Store::open(self.dir.join("state"))?;
        let stored: Option<Plan> = store.load("cluster")?;
        let earlier = stored.as_ref().unwrap_or(&fresh).clone();
        let running = self.host(CONTROL).is_up();
        let mut plan = earlier.amended(wishes, running)?;
        if stored.is_some() {
            check(&plan, !running).await?;
        }
        if !running {
            self.dismantle(&earlier).await?;
        } else if self.is_open()? {
            // Its master, agents and scheduler are about to be restarted, with settings that only this program knows.
            self.copy_binary()?;
        }
        store.save("cluster", &plan, Outlives::Machine)?;

        let starting = async {
            if !running {
                self.start_control_host(&mut plan, &store, progress).await?;
            }
            let start = Start::new(self, &plan, progress)?;
            start.all().await?;
            if running && plan.args != earlier.args { start.wait_for_min_uptime().await } else { Ok(()) }
        };
        let result = stop.run_until_cancelled(starting).await.unwrap_or(Err(Error::Interrupted));
        let Err(error) = result else { return Ok(()) };
        // The new `--arg` flags may be the cause, and would fail the next `up` too.
        let restored = Plan { args: args_to_restore(&error, &earlier, &plan), ..plan.clone() };
        store.save("cluster", &restored, Outlives::Machine)?;
        if !running {
            progress("stop", "what was started");
            self.dismantle(&plan).await?;
        } else if restored.args != plan.args && !stop.is_cancelled() {
            progress("restore", "the earlier --arg flags");
            let restoring = async { Start::new(self, &restored, progress)?.all().await };
            if let Some(Err(error)) = stop.run_until_cancelled(restoring).await {
                progress("note", &format!("the cluster does not start with them either: {error}"));
            }
        }
        Err(error)
    }

    /// `down --purge` would remove what it looks for.
    fn check_unused(&self) -> Result<(), Error> {
        // An `up` that was killed at once leaves an empty `state`.
        let is_empty = |path: &Path| fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none());
        let in_use =
            |entry: &str| self.dir.join(entry).exists() && !(entry == "state" && is_empty(&self.dir.join(entry)));
        let Some(entry) = OWN_ENTRIES.into_iter().find(|entry| in_use(entry)) else { return Ok(()) };
        let cause = format!("{} holds no cluster, yet has a `{entry}`; choose an empty directory", self.dir.display());
        Err(Error::Setting { flag: "dir", cause })
    }

    async fn start_control_host(&self, plan: &mut Plan, store: &Store, progress: Progress<'_>) -> Result<(), Error> {
        self.copy_binary()?;
        let (control, parts) = (self.host(CONTROL), Parts { cluster: self, plan });
        parts.write_names()?;
        control.start(&self.binary(), &parts.boot(&control)?).await?;
        match plan.master {
            Some(_) => network::share_machine(plan)?,
            None => network::wire_control(plan, &control)?,
        }
        store.save("cluster", plan, Outlives::Machine)?;
        if plan.master.is_none() && !plan.offline && network::open_way_out(plan)? {
            progress("note", "turned on this machine's IP forwarding, which `down` leaves on");
        }
        Ok(())
    }

    /// So that a rebuild or an uninstall does not change the cluster under way.
    fn copy_binary(&self) -> Result<(), Error> {
        let (own, copy) = (Path::new("/proc/self/exe"), self.binary());
        let (dir, draft) = (self.dir.join("bin"), copy.with_extension("draft"));
        fs::create_dir_all(&dir).map_err(Error::at(&dir))?;
        _ = fs::remove_file(&draft);
        let linked = own.canonicalize().and_then(|own| fs::hard_link(own, &draft));
        let placed = linked.or_else(|_| fs::copy(own, &draft).map(drop)).and_then(|()| fs::rename(&draft, &copy));
        // Renaming one link of a file onto another leaves both.
        _ = fs::remove_file(&draft);
        placed.map_err(Error::at(&copy))
    }
}

/// The `--arg` flags to store after a failed `up`: the earlier ones, plus those of each new agent that did not fail.
/// An agent that has registered refuses to restart with other resources or attributes.
fn args_to_restore(error: &Error, earlier: &Plan, plan: &Plan) -> Vec<Extra> {
    let has_failed = |name: &str| matches!(error, Error::PartFailed { part, .. } if part == name);
    let is_new = |(host, _): (&str, &str)| !earlier.hosts().iter().any(|known| known == host);
    let kept = plan.args.iter().filter(|it| it.part.split_once('/').is_some_and(is_new) && !has_failed(&it.part));
    earlier.args.iter().chain(kept).cloned().collect()
}

fn installed_runtime() -> Runtime {
    if tools::find("dockerd").is_err() && tools::find("containerd").is_ok() { Runtime::Cri } else { Runtime::Docker }
}

async fn check(plan: &Plan, ask_master: bool) -> Result<(), Error> {
    plan.args.iter().try_for_each(|extra| parts::check_name(plan, &extra.part))?;
    parts::check_installed(plan)?;
    // With credentials, only the scheduler can ask.
    if let Some(master) = plan.master.as_ref().filter(|_| ask_master && plan.credentials().is_empty()) {
        let explain = |cause| format!("{cause}; is {} a running Mesos master?", plan.master_shown());
        count_agents(master).await.map_err(|cause| Error::Setting { flag: "master", cause: explain(cause) })?;
    }
    Ok(())
}

async fn count_agents(master: &str) -> Result<usize, String> {
    let masters = master.parse::<Masters>().map_err(|error| error.to_string())?;
    let client = MasterClient::new(masters, &Settings::default()).map_err(|error| error.to_string())?;
    let answer = tokio::time::timeout(MASTER_TIMEOUT, client.agents()).await.map_err(|_| "no answer".to_owned())?;
    Ok(answer.map_err(|error| error.to_string())?.agents.len())
}

struct Start<'a> {
    parts: Parts<'a>,
    plane: ControlPlane,
    api: Api,
    hosts: Vec<Host>,
    /// Each part, with how often it had failed before.
    watched: Vec<(Host, &'static str, u32)>,
    progress: Progress<'a>,
}

impl<'a> Start<'a> {
    fn new(cluster: &'a LocalCluster, plan: &'a Plan, progress: Progress<'a>) -> Result<Self, Error> {
        let parts = Parts { cluster, plan };
        parts.write_names()?;
        let address = SocketAddrV4::new(plan.control_address(), plan.ports.api_server);
        let plane = ControlPlane::prepare(&cluster.dir, address, plan.ports.etcd)?;
        plane.write_certificate(&cluster.dir.join("pki/admin"), "admin", Some("system:masters"), &[])?;
        plane.write_kubeconfig(&cluster.kubeconfig(), "admin", Some("system:masters"))?;
        let kubeconfig = cluster.kubeconfig();
        std::os::unix::fs::chown(&kubeconfig, Some(access::owner()), None).map_err(Error::at(&kubeconfig))?;
        cluster.close_files()?;
        let hosts = cluster.hosts(plan);
        let each =
            hosts.iter().flat_map(|host| parts::names(plan, &host.name).into_iter().map(move |name| (host, name)));
        let watched = each.map(|(host, name)| (host.clone(), name, host.state(name).failures)).collect();
        Ok(Self { parts, plane, api: Api::new(&cluster.dir, plan)?, hosts, watched, progress })
    }

    async fn all(&self) -> Result<(), Error> {
        let (plan, control, api) = (self.parts.plan, &self.hosts[0], &self.api);
        let upstream = async |name, args| self.set_part(control, name, self.parts.upstream(control, name, args)?).await;
        let announce = |parts: &[&str], what: &str| {
            if parts.iter().any(|name| !control.state(name).running) {
                (self.progress)("start", what);
            }
        };
        announce(&["etcd", "kube-apiserver"], &format!("etcd and the API server, at {}", self.plane.url()));
        upstream("etcd", self.plane.etcd()).await?;
        upstream("kube-apiserver", self.plane.api_server()).await?;
        if plan.master.is_none() {
            announce(&["master"], &format!("the local Mesos, a stand-in, at {}", plan.master_address()));
            control.mount_machine_netns()?;
            self.set_part(control, "master", self.parts.master(control)).await?;
        }
        let runtime = plan.runtime.unwrap_or(Runtime::Docker);
        futures::future::try_join_all((1..self.hosts.len()).map(|place| self.agent(place, runtime))).await?;
        self.until("the API server", async || api.get("/readyz").await).await?;
        self.until("the API server to take the roles", async || api.furnish(plan).await).await?;

        announce(
            &["kube-controller-manager", "coredns", "scheduler"],
            "the controller manager, CoreDNS and the scheduler",
        );
        upstream("kube-controller-manager", self.plane.controller_manager()).await?;
        self.set_part(control, "coredns", self.parts.dns(control, &self.plane)?).await?;
        self.set_part(control, "scheduler", self.parts.scheduler(control, &self.plane)?).await?;
        self.until("the scheduler", async || api.probe(&plan.scheduler_address(), "/readyz").await).await?;
        let dns = format!("{}:{}", plan.control_address(), plan.ports.dns_readiness);
        self.until("CoreDNS", async || api.probe(&dns, "/ready").await).await?;

        (self.progress)("wait", "for the nodes");
        for object in ["serviceaccounts/default", "configmaps/kube-root-ca.crt"] {
            let path = format!("/api/v1/namespaces/default/{object}");
            self.until("the controller manager", async || api.get(&path).await).await?;
        }
        // With credentials, only the scheduler can ask.
        if plan.master.is_none() && plan.credentials().is_empty() {
            self.until("the agents to register", async || self.agents_registered().await).await?;
        }
        self.until("the nodes", async || self.nodes_ready().await).await
    }

    async fn wait_for_min_uptime(&self) -> Result<(), Error> {
        let states = || Vec::from_iter(self.watched.iter().map(|(host, name, _)| host.state(name)));
        let look = async || {
            let before = states();
            tokio::time::sleep(MIN_UPTIME).await;
            (before.iter().all(|state| state.running) && before == states()).then_some(()).ok_or_else(String::new)
        };
        self.until("the parts to keep running", look).await
    }

    async fn set_part(&self, host: &Host, name: &str, part: Part) -> Result<(), Error> {
        if host.state(name).running && host.parts()?.get(name).is_some_and(|old| *old != part) {
            (self.progress)("restart", &format!("{}/{name}, whose flags have changed", host.name));
        }
        host.set_part(name, part).await
    }

    async fn agent(&self, place: usize, runtime: Runtime) -> Result<(), Error> {
        let Parts { cluster, plan } = self.parts;
        let (host, address) = (&self.hosts[place], plan.address_of(place));
        if !host.is_up() {
            (self.progress)("start", &format!("{}, at {address}, with its own {}", host.name, runtime.daemon()));
            cluster.wipe(plan, host).await?;
            host.start(&cluster.binary(), &self.parts.boot(host)?).await?;
            network::wire_agent(plan, &self.hosts[0], host, address)?;
        }
        self.set_part(host, runtime.daemon(), self.parts.daemon(host, runtime)?).await?;
        let answers = async || host.listens_on(runtime.socket()).then_some(()).ok_or_else(String::new);
        self.until(&format!("{}/{}", host.name, runtime.daemon()), answers).await?;
        // Before the agent, whose first pods would find no image.
        if !host.parts()?.contains_key("agent") {
            cluster.archives().iter().try_for_each(|archive| images::import(host, runtime, archive))?;
        }
        host.mount_machine_netns()?;
        self.set_part(host, "agent", self.parts.agent(host, place)).await
    }

    async fn agents_registered(&self) -> Result<(), String> {
        let active = count_agents(&self.parts.plan.master_address()).await?;
        (active + 1 >= self.hosts.len()).then_some(()).ok_or_else(|| format!("{active} have"))
    }

    /// All the local ones, as far as `--agent-selector` gives them a Node; else any one.
    async fn nodes_ready(&self) -> Result<(), String> {
        let plan = self.parts.plan;
        let nodes = self.api.nodes().await?;
        let ready = |name: &String| nodes.iter().any(|(node, lack)| node == name && lack.is_none());
        let selective = plan.args.iter().any(|extra| extra.flag.starts_with("--agent-selector"));
        let enough = match plan.master.is_none() && !selective {
            true => plan.hosts()[1..].iter().all(ready),
            false => nodes.iter().any(|(_, lack)| lack.is_none()),
        };
        let lacks = nodes.iter().map(|(name, lack)| format!("{name}: {}", lack.unwrap_or("ready")));
        enough.then_some(()).ok_or_else(|| format!("{} found; {}", nodes.len(), Vec::from_iter(lacks).join(", ")))
    }

    /// Ends early if any part keeps failing.
    async fn until<T>(&self, what: &str, look: impl AsyncFn() -> Result<T, String>) -> Result<T, Error> {
        wait::until(what, async || {
            for (host, name, before) in &self.watched {
                let state = host.state(name);
                if state.failures >= before + FAILURES_BORNE {
                    return Err(host.failure(name, &state.last_exit.unwrap_or_default()));
                }
            }
            Ok(look().await)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_failure_only_a_new_agent_that_took_its_flags_keeps_them() {
        let args = |flags: &[&str]| Vec::from_iter(flags.iter().map(|flag| flag.parse::<Extra>().unwrap()));
        let base = Plan::new(String::new(), &Wishes::default(), Runtime::Cri);
        let earlier = Plan { agents: 1, args: args(&["etcd=-a"]), ..base.clone() };
        let new = args(&["scheduler=-b", "agent-1/agent=-c", "agent-2/agent=-d", "agent-3/agent=-e"]);
        let plan = Plan { agents: 3, args: new, ..base };
        let part = "agent-3/agent".to_owned();
        let error = Error::PartFailed { part, how: String::new(), log: "log".into(), last: String::new() };
        assert_eq!(args_to_restore(&error, &earlier, &plan), args(&["etcd=-a", "agent-2/agent=-d"]));
    }
}

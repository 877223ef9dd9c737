//! Drains a Node within its disruption budgets, has its executor replaced, and uncordons it.
//!
//! It needs only the API server. The request to the scheduler is an annotation that names the executor, so it is carried
//! out at most once, by whichever scheduler leads, and only while the Node is cordoned.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, NodeCondition, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use mesolet_contract::annotations::{EXECUTOR_ID, RESTART_CORDON, RESTART_EXECUTOR, RESTART_PING};
use mesolet_kubeapi::{explain, is_conflict_or_not_found, status_code};
use mesolet_pod::PodExt;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::FRAMEWORK_ID;
use super::eviction::evict;
use super::pods::status::{is_deleting, is_terminal, stays_in_drain};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// As often as `kubectl drain` retries.
const EVICTION_RETRY_INTERVAL: Duration = Duration::from_secs(5);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(15);
/// Long enough for a standby to take over from a dead leader.
const PING_TIMEOUT: Duration = Duration::from_secs(30);
const NAMES_SHOWN: usize = 5;

#[derive(Clone, Copy, Debug, Default)]
pub struct RestartOptions {
    pub timeout: Option<Duration>,
    /// Also evict the pods that no controller would replace.
    pub force: bool,
    pub delete_emptydir_data: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    Cordoned,
    Evicted(String),
    /// The executor with this ID is being replaced.
    Replacing(String),
    /// What the restart now waits for.
    Waiting(String),
    /// The command gives up after its request, which the scheduler may have acted on.
    ReplacementMayContinue,
    Uncordoned,
    /// It was cordoned before.
    LeftCordoned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Restarted,
    /// Executors start on demand, and this Node had none.
    NoExecutor,
}

#[derive(Debug, thiserror::Error)]
pub enum RestartError {
    #[error("there is no such Node; `kubectl get nodes` lists them")]
    NoSuchNode,
    #[error("it is not a Node of mesolet's scheduler")]
    ForeignNode,
    #[error("the scheduler has not named its executor; check that the scheduler runs, and is as new as this command")]
    ExecutorNotNamed,
    #[error("it has no executor to replace, and is not ready: {0}")]
    NotReady(String),
    #[error("no controller would replace {0}; give --force to evict all the same")]
    UnmanagedPods(String),
    #[error("the emptyDir volumes of {0} would be lost; give --delete-emptydir-data to allow that")]
    EmptyDirData(String),
    #[error(
        "no controller would replace {unmanaged}, and the emptyDir volumes of {with_data} would be lost; give --force \
         and --delete-emptydir-data to evict all the same"
    )]
    UnmanagedPodsAndEmptyDirData { unmanaged: String, with_data: String },
    #[error("no scheduler has answered in {} s, so nothing was evicted; see `mesolet status`", PING_TIMEOUT.as_secs())]
    NoScheduler,
    #[error("someone has uncordoned it, which cancels the restart")]
    Uncordoned,
    #[error("--timeout has passed, while waiting for {0}")]
    TimedOut(String),
    #[error("interrupted, while waiting for {0}")]
    Interrupted(String),
    #[error("it may still be cordoned, so run this command again or `kubectl uncordon`: {0}")]
    NotReleased(String),
    #[error("{}", explain(.0))]
    Api(#[from] kube::Error),
}

pub struct Restart<'a> {
    client: Client,
    name: &'a str,
    options: RestartOptions,
    progress: &'a dyn Fn(Progress),
    waiting_for: String,
    has_requested_replacement: bool,
}

impl<'a> Restart<'a> {
    pub fn new(client: Client, node: &'a str, options: RestartOptions, progress: &'a dyn Fn(Progress)) -> Self {
        Self {
            client,
            name: node,
            options,
            progress,
            waiting_for: "the API server".to_owned(),
            has_requested_replacement: false,
        }
    }

    /// However it ends, it withdraws its request and removes its own cordon. A refusal at the start changes nothing.
    pub async fn run(mut self, stop: &CancellationToken) -> Result<Outcome, RestartError> {
        let (limit, mut needs_release) = (self.options.timeout.unwrap_or(Duration::MAX), false);
        let ended = stop.run_until_cancelled(timeout(limit, self.restart(&mut needs_release))).await;
        let result = match ended {
            Some(Ok(result)) => result,
            Some(Err(_)) => Err(RestartError::TimedOut(self.waiting_for.clone())),
            None => Err(RestartError::Interrupted(self.waiting_for.clone())),
        };
        if self.has_requested_replacement && result.is_err() {
            (self.progress)(Progress::ReplacementMayContinue);
        }
        if !needs_release {
            return result;
        }
        let failure = match timeout(RELEASE_TIMEOUT, self.release()).await {
            Ok(Ok(()) | Err(RestartError::NoSuchNode)) => return result,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the API server does not answer".to_owned(),
        };
        let earlier = result.err().map(|error| format!("; before that, {error}")).unwrap_or_default();
        Err(RestartError::NotReleased(failure + &earlier))
    }

    async fn restart(&mut self, needs_release: &mut bool) -> Result<Outcome, RestartError> {
        let node = self.nodes().get_opt(self.name).await?.ok_or(RestartError::NoSuchNode)?;
        *needs_release = node.annotations().contains_key(RESTART_CORDON);
        let Some(executor) = executor_to_replace(&node)? else { return Ok(Outcome::NoExecutor) };
        check_evictable(&self.pods_to_evict().await?, self.options)?;
        *needs_release = true;
        self.ping_scheduler().await?;
        let cordon = |node: &Node| (!is_cordoned(node)).then(|| patch(json!({RESTART_CORDON: "true"}), Some(true)));
        if self.update_node(cordon).await? {
            (self.progress)(Progress::Cordoned);
        }
        self.drain().await?;
        self.replace(executor, ready_condition(&node).cloned()).await.map(|()| Outcome::Restarted)
    }

    /// With no scheduler, evicted pods would stay pending. Its Lease cannot tell, since leader election is optional.
    async fn ping_scheduler(&mut self) -> Result<(), RestartError> {
        self.update_node(|_| Some(patch(json!({RESTART_PING: "true"}), None))).await?;
        let deadline = Instant::now() + PING_TIMEOUT;
        loop {
            sleep(POLL_INTERVAL).await;
            if !self.node().await?.annotations().contains_key(RESTART_PING) {
                return Ok(());
            } else if Instant::now() >= deadline {
                return Err(RestartError::NoScheduler);
            }
            self.wait_for("a scheduler to answer".to_owned());
        }
    }

    /// The pods are those of the first two lists. The second has any that was on its way at the cordon. Later ones
    /// ignore the cordon, so they would come back however often they were evicted.
    async fn drain(&mut self) -> Result<(), RestartError> {
        let mut uids = BTreeSet::new();
        // The reason and the time of each refused eviction, by the pod's name.
        let mut refusals = BTreeMap::<String, (String, Instant)>::new();
        for round in 0.. {
            let mut pods = self.pods_to_evict().await?;
            if round < 2 {
                check_evictable(&pods, self.options)?;
                uids.extend(pods.iter().map(ResourceExt::uid));
            }
            pods.retain(|pod| uids.contains(&pod.uid()));
            if pods.is_empty() && round > 0 {
                break;
            }
            let mut refused = None;
            for pod in pods.iter().filter(|pod| !is_deleting(pod)) {
                let name = pod.full_name().to_string();
                if refusals.get(&name).is_none_or(|(_, time)| time.elapsed() >= EVICTION_RETRY_INTERVAL) {
                    refusals.remove(&name);
                    match evict(&self.client, pod).await {
                        Ok(()) => (self.progress)(Progress::Evicted(name.clone())),
                        Err(error) if is_conflict_or_not_found(&error) => {}
                        Err(error) if is_permanent(&error) => return Err(error.into()),
                        Err(error) => _ = refusals.insert(name.clone(), (refusal_cause(&error), Instant::now())),
                    }
                }
                refused = refused.or(refusals.get(&name).map(|(cause, _)| format!("the eviction of {name}: {cause}")));
            }
            if !pods.is_empty() {
                self.wait_for(refused.unwrap_or_else(|| format!("{} to stop", names(pods.iter()))));
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// `before` is the `Ready` condition as it was when the Node named `executor`. A transition to wait for may never
    /// come, since a DaemonSet's pod can bring the next executor before the Node is marked not ready.
    async fn replace(&mut self, executor: String, mut before: Option<NodeCondition>) -> Result<(), RestartError> {
        self.update_node(|_| Some(patch(json!({RESTART_EXECUTOR: executor}), None))).await?;
        self.has_requested_replacement = true;
        (self.progress)(Progress::Replacing(executor.clone()));
        loop {
            let node = self.node().await?;
            let is_replaced = node.annotations().get(EXECUTOR_ID) != Some(&executor);
            if !is_replaced {
                before = ready_condition(&node).cloned();
            }
            let awaited = match ready_condition(&node) {
                _ if !is_replaced && !is_cordoned(&node) => return Err(RestartError::Uncordoned),
                _ if !is_replaced => "the scheduler to shut the executor down".to_owned(),
                Some(ready) if ready.status != "True" => {
                    format!("the Node to be ready: {}", ready.message.as_deref().unwrap_or_default())
                }
                // The annotation may change before the old kubelet's status is overwritten.
                Some(ready) if Some(ready) != before.as_ref() => return Ok(()),
                _ => "the new kubelet to report".to_owned(),
            };
            self.wait_for(awaited);
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn release(&mut self) -> Result<(), RestartError> {
        let mut outcome = None;
        let release = |node: &Node| {
            let is_own_cordon = node.annotations().contains_key(RESTART_CORDON);
            outcome =
                is_cordoned(node).then_some(if is_own_cordon { Progress::Uncordoned } else { Progress::LeftCordoned });
            Some(patch(
                json!({RESTART_CORDON: null, RESTART_EXECUTOR: null, RESTART_PING: null}),
                is_own_cordon.then_some(false),
            ))
        };
        self.update_node(release).await?;
        outcome.into_iter().for_each(self.progress);
        Ok(())
    }

    fn wait_for(&mut self, what: String) {
        if self.waiting_for != what {
            self.waiting_for.clone_from(&what);
            (self.progress)(Progress::Waiting(what));
        }
    }

    fn nodes(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }

    async fn node(&mut self) -> Result<Node, RestartError> {
        let (nodes, name) = (self.nodes(), self.name);
        self.retry(async || nodes.get_opt(name).await).await?.ok_or(RestartError::NoSuchNode)
    }

    async fn pods_to_evict(&mut self) -> Result<Vec<Pod>, RestartError> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={}", self.name));
        let pods = Api::<Pod>::all(self.client.clone());
        let listed = self.retry(async || pods.list(&on_node).await).await?;
        Ok(listed.into_iter().filter(|pod| !stays_in_drain(pod) && !is_terminal(pod)).collect())
    }

    /// Applies the patch that `change` makes for the Node as it is at that moment. Returns whether there was one.
    async fn update_node(&mut self, mut change: impl FnMut(&Node) -> Option<Value>) -> Result<bool, RestartError> {
        let (nodes, name) = (self.nodes(), self.name);
        loop {
            let node = self.node().await?;
            let Some(mut patch) = change(&node) else { return Ok(false) };
            patch["metadata"]["resourceVersion"] = json!(node.resource_version());
            match self.retry(async || nodes.patch(name, &PatchParams::default(), &Patch::Merge(&patch)).await).await {
                Err(error) if is_conflict_or_not_found(&error) => {}
                result => return Ok(result.map(|_| true)?),
            }
        }
    }

    /// Outlasts a restart of the API server.
    async fn retry<T>(&mut self, call: impl AsyncFn() -> kube::Result<T>) -> kube::Result<T> {
        loop {
            match call().await {
                Err(error) if !is_permanent(&error) => self.wait_for(format!("the API server: {}", explain(&error))),
                result => return result,
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

fn is_permanent(error: &kube::Error) -> bool {
    status_code(error).is_some_and(|code| code < 500 && code != 429)
}

/// The cause of a 429 names the budget, and says how many pods it lacks.
fn refusal_cause(error: &kube::Error) -> String {
    let kube::Error::Api(status) = error else { return explain(error) };
    let cause = status.details.iter().flat_map(|details| &details.causes).find(|cause| !cause.message.is_empty());
    cause.map_or(&status.message, |cause| &cause.message).clone()
}

fn patch(annotations: Value, unschedulable: Option<bool>) -> Value {
    let mut patch = json!({"metadata": {"annotations": annotations}});
    if let Some(unschedulable) = unschedulable {
        patch["spec"] = json!({"unschedulable": unschedulable});
    }
    patch
}

fn is_cordoned(node: &Node) -> bool {
    node.spec.as_ref().and_then(|spec| spec.unschedulable) == Some(true)
}

fn ready_condition(node: &Node) -> Option<&NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")
}

/// `None` for a Node that is ready with no executor.
fn executor_to_replace(node: &Node) -> Result<Option<String>, RestartError> {
    match (node.annotations().get(EXECUTOR_ID), ready_condition(node)) {
        _ if !node.annotations().contains_key(FRAMEWORK_ID) => Err(RestartError::ForeignNode),
        (Some(executor), _) => Ok(Some(executor.clone())),
        (None, Some(ready)) if ready.status != "True" => {
            Err(RestartError::NotReady(ready.message.clone().unwrap_or_default()))
        }
        (None, Some(ready)) if ready.reason.as_deref() == Some(super::nodes::object::IDLE_REASON) => Ok(None),
        (None, _) => Err(RestartError::ExecutorNotNamed),
    }
}

/// Refuses what `kubectl drain` refuses without the same two flags.
fn check_evictable(pods: &[Pod], options: RestartOptions) -> Result<(), RestartError> {
    let those = |matches: fn(&Pod) -> bool| names(pods.iter().filter(|pod| !is_deleting(pod) && matches(pod)));
    let unmanaged = those(|pod| pod.owner_references().iter().all(|owner| owner.controller != Some(true)));
    let with_data = those(|pod| pod.pod_spec().volumes.iter().flatten().any(|volume| volume.empty_dir.is_some()));
    match (options.force || unmanaged.is_empty(), options.delete_emptydir_data || with_data.is_empty()) {
        (true, true) => Ok(()),
        (false, true) => Err(RestartError::UnmanagedPods(unmanaged)),
        (true, false) => Err(RestartError::EmptyDirData(with_data)),
        (false, false) => Err(RestartError::UnmanagedPodsAndEmptyDirData { unmanaged, with_data }),
    }
}

fn names<'a>(mut pods: impl Iterator<Item = &'a Pod>) -> String {
    let shown = Vec::from_iter(pods.by_ref().take(NAMES_SHOWN).map(|pod| pod.full_name().to_string())).join(", ");
    match pods.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use axum::routing::get;
    use axum::{Json, Router};

    use super::*;

    /// Restarts a Node that never changes and has no pods, and interrupts that at its first wait.
    async fn progress_until_interrupted(annotations: Value, is_cordoned: bool) -> Vec<Progress> {
        let node = Json(json!({"metadata": {"annotations": annotations}, "spec": {"unschedulable": is_cordoned}}));
        let pods = Json(json!({"metadata": {}, "items": []}));
        let api =
            Router::new().route("/api/v1/pods", get(pods)).route("/api/v1/nodes/n", get(node.clone()).patch(node));
        let (stop, seen) = (CancellationToken::new(), RefCell::new(Vec::new()));
        let record = |progress| {
            if matches!(progress, Progress::Waiting(_)) {
                stop.cancel();
            }
            seen.borrow_mut().push(progress);
        };
        let result =
            Restart::new(Client::new(api, "default"), "n", RestartOptions::default(), &record).run(&stop).await;
        assert!(matches!(result, Err(RestartError::Interrupted(_))), "{result:?}");
        seen.into_inner()
    }

    #[tokio::test]
    async fn the_node_is_not_cordoned_until_a_scheduler_has_answered() {
        let unanswered = json!({FRAMEWORK_ID: "f", EXECUTOR_ID: "e", RESTART_PING: "true"});
        let waiting = Progress::Waiting("a scheduler to answer".to_owned());
        assert_eq!(progress_until_interrupted(unanswered, false).await, [waiting]);
    }

    #[tokio::test]
    async fn an_interruption_after_the_request_says_that_the_replacement_may_continue() {
        let progress = progress_until_interrupted(json!({FRAMEWORK_ID: "f", EXECUTOR_ID: "e"}), true).await;
        assert!(progress.ends_with(&[Progress::ReplacementMayContinue, Progress::LeftCordoned]), "{progress:?}");
    }

    fn pod(name: &str, controller: bool, volumes: Value) -> Pod {
        let owner =
            json!({"apiVersion": "v1", "kind": "ReplicaSet", "name": "r", "uid": "u", "controller": controller});
        let metadata = json!({"name": name, "namespace": "a", "ownerReferences": [owner]});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"containers": [], "volumes": volumes}})).unwrap()
    }

    #[test]
    fn a_pod_with_no_controller_or_with_an_empty_dir_is_evicted_only_with_its_flag() {
        let scratch = json!([{"name": "v", "emptyDir": {}}]);
        let pods = [pod("web", true, json!([])), pod("bare", false, json!([])), pod("cache", true, scratch)];
        let check = |force, delete_emptydir_data| {
            check_evictable(&pods, RestartOptions { force, delete_emptydir_data, timeout: None })
        };
        assert!(matches!(check(false, true), Err(RestartError::UnmanagedPods(names)) if names == "a/bare"));
        assert!(matches!(check(true, false), Err(RestartError::EmptyDirData(names)) if names == "a/cache"));
        let both = check(false, false).unwrap_err().to_string();
        assert!(
            ["a/bare", "a/cache", "--force and --delete-emptydir-data"].iter().all(|it| both.contains(it)),
            "{both}"
        );
        check(true, true).unwrap();
    }

    #[test]
    fn a_node_with_no_named_executor_is_explained_by_its_condition() {
        let find = |annotations: Value, status: &str, reason: &str| {
            let ready = json!({"type": "Ready", "status": status, "reason": reason, "message": "why"});
            let node = json!({"metadata": {"annotations": annotations}, "status": {"conditions": [ready]}});
            executor_to_replace(&serde_json::from_value(node).unwrap())
        };
        let ours = json!({FRAMEWORK_ID: "f"});
        assert!(matches!(find(json!({}), "True", "KubeletReady"), Err(RestartError::ForeignNode)));
        assert!(matches!(find(ours.clone(), "True", "KubeletReady"), Err(RestartError::ExecutorNotNamed)));
        assert!(matches!(find(ours.clone(), "False", "NotOffered"), Err(RestartError::NotReady(why)) if why == "why"));
        assert!(matches!(find(ours, "True", "NoExecutor"), Ok(None)));
        assert_eq!(find(json!({FRAMEWORK_ID: "f", EXECUTOR_ID: "e"}), "False", "").unwrap().unwrap(), "e");
    }
}

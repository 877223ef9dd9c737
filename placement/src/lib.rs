//! Chooses an agent for a pod, or says why none fits. It is pure, and follows kube-scheduler's rules and terms.
//!
//! A [`Placer`] caches the cluster's nodes, pods and volumes. For one pod, [`DryRun::find_node`] runs the *filters* to
//! find feasible nodes, and *scores* those to pick the best. A filter that rejects a node gives an
//! [`UnschedulableReason`], and [`explain`] sums the reasons up. If no node is feasible, a [`Preemption`] names the
//! *victims* to delete, and the node to *nominate*. None of these changes the cache: the caller commits a result, or
//! drops it.
//!
//! The caller checks cpus, memory and ports in a callback, since these come as Mesos offers. Agents are named by a type
//! parameter `Id`.
//!
//! | module | job |
//! |---|---|
//! | `placer` | The [`Placer`], its dry runs, and the search for a node. |
//! | `filter` | The filters, in order. |
//! | `score` | The scores, and how much each counts. |
//! | `preemption` | Victims and disruption budgets. |
//! | `reasons`, `resources` | Why a node was rejected, as data and as text, and the [`ResourceAmount`]s quoted. |
//! | `summary` | The reasons in kube-scheduler's words. |
//! | `node`, `pod` | Nodes and pods, as filters and scores read them. |
//! | `volumes` | Claims and volumes, and the binding of claims that wait for their first consumer. |
//! | `cache`, `index` | Which pod is on which node, with the counts that affinity and topology spread need. |
//!
//! # Adding a filter
//!
//! 1. Write a function in `filter.rs`, and add it to `FILTERS` there. It applies to pods with `nodeName` too, unless it
//!    checks `bypasses_scheduler`.
//! 2. Add a variant to [`UnschedulableReason`] in `reasons.rs`, with text in `cause` and `clause`. The compiler does
//!    not ask about `sentence`, `outlook` or `depends_on_other_pods`, so check that their defaults suit it.
//!    If kube-scheduler has words for it, add them in `summary.rs`.
//! 3. In `console/src/diagnosis/pending.rs`, give it advice and a code for `mesolet why` in `cause_and_fixes`, and a
//!    rank in `closeness_to_fitting`, which also has a default. List the filter in `docs/reference/scheduling.md`, and
//!    a new code under "Causes" in `states.md` there.
//! 4. If the filter reads a field that [`PodInfo`] or [`Node`] lacks, add it in `pod.rs` or `node.rs`.
//! 5. Test it in `tests.rs`.
//!
//! A score is a variant of `Score` in `score.rs`, with a default weight in `SCORES` and an arm in `best`.

mod cache;
mod filter;
mod index;
mod node;
mod placer;
mod pod;
mod preemption;
mod reasons;
mod resources;
mod score;
mod summary;
#[cfg(test)]
mod tests;
mod volumes;

pub use self::filter::Filters;
pub use self::node::{ATTRIBUTE_PREFIX, Node, NodeLabels, REGION, ZONE};
pub use self::placer::{DryRun, Fit, Placer};
pub use self::pod::{PodInfo, matches_node};
pub use self::preemption::{DisruptionBudgets, Preemption, Victim};
pub use self::reasons::{Blocker, ClaimProblem, Explanation, Outlook, UnschedulableReason, explain};
pub use self::resources::{CPUS, DISK, MEM, ResourceAmount};
pub use self::score::{InvalidScoring, Scoring, Strategy, Utilization, Weights};
pub use self::volumes::{StorageObjects, VolumeBinding};

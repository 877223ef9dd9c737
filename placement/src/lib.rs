//! Chooses an agent for a pod, or says why none fits. It is pure, and follows kube-scheduler's rules and terms.
//!
//! A [`Placer`] caches the cluster's nodes, pods and volumes. For one pod, [`DryRun::find_node`] runs the *filters* to
//! find feasible nodes, and *scores* those to pick the best. A filter that rejects a node gives an
//! [`UnschedulableReason`], and [`explain`] sums the reasons up. If no node is feasible, [`plan_preemption`] picks the
//! *victims* to delete, and the node to *nominate*. None of these changes the cache: the caller commits a result, or
//! drops it.
//!
//! Whether an agent has the cpus, memory and ports is the caller's to say, through a callback, since these come as
//! Mesos offers. Agents are named by a type parameter `Id`.
//!
//! | module | job |
//! |---|---|
//! | `placer` | The [`Placer`], and its search for a node. |
//! | `dry_run` | Changes to the placer that undo themselves, such as the assumed pods of a gang. |
//! | `filter` | The filters, in order. |
//! | `score`, `weights` | The scores, and how much each counts. |
//! | `preemption` | Victims and disruption budgets. |
//! | `reasons`, `amount` | Why a node was rejected, as data and as text. |
//! | `node`, `labels` | A node, as filters and scores read it. |
//! | `pod`, `constraints`, `query` | A pod, as filters and scores read it. |
//! | `volumes` | Claims and volumes, and the binding of claims that wait for their first consumer. |
//! | `cache`, `index` | Which pod is on which node, with the counts that affinity and topology spread need. |
//!
//! # Adding a filter
//!
//! 1. Write a function in `filter/mod.rs`, and add it to `FILTERS` there.
//! 2. Add a variant to [`UnschedulableReason`] in `reasons.rs`. The compiler then asks for its text, and for the advice
//!    that `mesolet why` gives.
//! 3. If the filter reads a field that [`PodInfo`] or [`Node`] lacks, add it in `pod.rs` or `node.rs`.
//! 4. Test it in `tests.rs`.
//!
//! A score is a variant of `Score` with a default weight in `weights.rs`, and an arm in `score.rs`.

mod amount;
mod cache;
mod constraints;
mod dry_run;
mod filter;
mod index;
mod labels;
mod node;
mod placer;
mod pod;
mod preemption;
mod query;
mod reasons;
mod score;
#[cfg(test)]
mod tests;
mod volumes;
mod weights;

pub use self::amount::{CPUS, DISK, MEM, ResourceAmount};
pub use self::dry_run::DryRun;
pub use self::filter::Filters;
pub use self::labels::NodeLabels;
pub use self::node::{ATTRIBUTE_PREFIX, Node, REGION, ZONE};
pub use self::placer::{Fit, Placer};
pub use self::pod::{PodInfo, matches_node};
pub use self::preemption::{Candidate, DisruptionBudgets, Preemption, Victim, plan_preemption};
pub use self::reasons::{ClaimProblem, Explanation, Outlook, UnschedulableReason, explain};
pub use self::score::Utilization;
pub use self::volumes::{StorageObjects, VolumeBinding};
pub use self::weights::{InvalidScoring, Scoring, Strategy, Weights};

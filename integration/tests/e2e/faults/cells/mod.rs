//! The faults. Each strikes, lets the held pods go on, lasts, and is mended.

mod links;
mod processes;
mod removals;
mod stories;

use mesolet_integration::Runtime;

use super::rig::Rig;

/// Seconds: less than every timeout.
const SHORT: u64 = 4;
/// More than the node's grace period, the bind timeout, and the time in which an API server must answer.
const LONG: u64 = 45;

/// The most that a fault may cost. None may start a container a second time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Harm {
    /// Every pod goes on, and no request fails.
    None,
    /// Every pod goes on, but Kubernetes takes those of a Node that is not ready out of their Services.
    Unready,
    /// Likewise on every Node.
    AllUnready,
    /// The pods of `agent-1` may end.
    PodsEnd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    /// It may strike at any moment, so churn uses it too.
    Anywhere,
    /// Likewise, but it replaces the scheduler or the child, whose memory then starts afresh.
    Restarts,
    /// It needs the pods that are held in their stages.
    Staged,
    /// It sets a stage of its own.
    Unstaged,
    /// No other cell can follow it on the same cluster.
    Last,
}

pub(super) struct Cell {
    pub(super) name: String,
    pub(super) runtime: Runtime,
    pub(super) harm: Harm,
    pub(super) scope: Scope,
    pub(super) fault: Box<dyn Fn(&Rig) + Send>,
}

impl Cell {
    fn new(name: impl Into<String>, harm: Harm, scope: Scope, fault: impl Fn(&Rig) + Send + 'static) -> Self {
        Self { name: name.into(), runtime: Runtime::Cri, harm, scope, fault: Box::new(fault) }
    }
}

pub(super) fn all() -> Vec<Cell> {
    let mut cells = processes::cells();
    cells.extend(stories::cells());
    cells.extend(removals::cells());
    cells.extend(links::cells());
    // The faults in which the runtime has a part are repeated on Docker.
    let of_runtime =
        ["runtime", "kill-child", "kill-supervisor", "kill-executor", "full-disk-long", "registry", "pruned"];
    let again = processes::cells().into_iter().chain(stories::cells()).chain(removals::cells());
    let again = again.filter(|cell| of_runtime.iter().any(|word| cell.name.contains(word)));
    cells.extend(again.map(|cell| Cell { name: format!("docker/{}", cell.name), runtime: Runtime::Docker, ..cell }));
    cells
}

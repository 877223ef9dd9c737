//! The faults. Each one is injected, releases the held pods, lasts for a while, and is then repaired.

mod links;
mod processes;
mod removals;
mod scenarios;

use mesolet_integration::Runtime;

use super::testbed::Testbed;

/// Seconds: less than every timeout.
const SHORT: u64 = 4;
/// More than the node's grace period, the bind timeout, and the time in which an API server must answer.
const LONG: u64 = 45;

/// The worst effect that a fault is allowed. No fault may start a container a second time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Impact {
    /// Every pod goes on, and no request fails.
    None,
    /// Every pod goes on, but Kubernetes takes those of a Node that is not ready out of their Services.
    Unready,
    /// Likewise on every Node.
    AllUnready,
    /// The pods of `agent-1` may end.
    PodsEnd,
}

/// When a fault can be injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timing {
    /// The fault can be injected at any moment, so churn uses it too.
    AnyTime,
    /// Likewise, but it restarts the scheduler or the child, which resets the memory use that churn measures.
    AnyTimeWithRestart,
    /// The fault needs the pods that the runner holds in each stage of their life.
    HeldPods,
    /// The fault sets up its own pods, so the runner holds none.
    OwnSetup,
    /// No other cell can follow it on the same cluster.
    Last,
}

pub(super) struct Cell {
    pub(super) name: String,
    pub(super) runtime: Runtime,
    pub(super) impact: Impact,
    pub(super) timing: Timing,
    pub(super) fault: Box<dyn Fn(&Testbed) + Send>,
}

impl Cell {
    fn new(name: impl Into<String>, impact: Impact, timing: Timing, fault: impl Fn(&Testbed) + Send + 'static) -> Self {
        Self { name: name.into(), runtime: Runtime::Cri, impact, timing, fault: Box::new(fault) }
    }
}

pub(super) fn all() -> Vec<Cell> {
    let mut cells = processes::cells();
    cells.extend(scenarios::cells());
    cells.extend(removals::cells());
    cells.extend(links::cells());
    // The faults in which the runtime has a part are repeated on Docker.
    let of_runtime =
        ["runtime", "kill-child", "kill-supervisor", "kill-executor", "full-disk-long", "registry", "pruned"];
    let on_docker = processes::cells().into_iter().chain(scenarios::cells()).chain(removals::cells());
    let on_docker = on_docker.filter(|cell| of_runtime.iter().any(|word| cell.name.contains(word)));
    cells.extend(on_docker.map(|cell| Cell {
        name: format!("docker/{}", cell.name),
        runtime: Runtime::Docker,
        ..cell
    }));
    cells
}

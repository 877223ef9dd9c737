//! Why the node's network cannot take pods. The kubelet reports it in the Node's `Ready` condition.

use std::collections::BTreeMap;

use tokio::sync::watch;

/// The current problem of each part of the network. Clones share them.
#[derive(Clone, Default)]
pub struct Readiness(watch::Sender<BTreeMap<&'static str, String>>);

impl Readiness {
    /// Sets or clears the problem of `part`, which is only a key. The message names the cause and the fix.
    ///
    /// Services drop the pods of a Node that is not ready, and Kubernetes evicts them after five minutes. So this is
    /// for a problem that lasts, and not for a part that is still starting.
    pub fn set(&self, part: &'static str, problem: Option<String>) {
        self.0.send_if_modified(|problems| match problem {
            Some(problem) => problems.insert(part, problem.clone()) != Some(problem),
            None => problems.remove(part).is_some(),
        });
    }

    /// All of the problems in one line, or `None` if the network is ready.
    pub fn problems(&self) -> Option<String> {
        let problems = Vec::from_iter(self.0.borrow().values().cloned());
        (!problems.is_empty()).then(|| problems.join("; and "))
    }

    /// Resolves at the first change after this call.
    pub fn changed(&self) -> impl Future<Output = ()> {
        let mut problems = self.0.subscribe();
        async move { _ = problems.changed().await }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn the_network_is_ready_once_every_part_is_and_a_repeated_problem_is_no_change() {
        let readiness = Readiness::default();
        readiness.set("a", Some("no nft".into()));
        let changed = readiness.changed();
        readiness.set("a", Some("no nft".into()));
        assert!(changed.now_or_never().is_none());
        let changed = readiness.changed();
        readiness.set("b", Some("no vxlan".into()));
        assert!(changed.now_or_never().is_some());
        assert_eq!(readiness.problems().unwrap(), "no nft; and no vxlan");
        ["a", "b"].into_iter().for_each(|part| readiness.set(part, None));
        assert_eq!(readiness.problems(), None);
    }
}

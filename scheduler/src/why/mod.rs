//! Why a pod is not running, and what would fix it.
//!
//! | module | job |
//! |---|---|
//! | `placement` | Pure. For a pod with no task. |
//! | `task` | Pure. For one whose task cannot start, cannot be reached, or has ended. |
//! | `containers`, `probes` | Pure. For one that the kubelet has. |
//! | `inquiry` | [`ask`]: joins the scheduler's answer with the API server's pod and events. |

pub(crate) mod containers;
mod inquiry;
pub(crate) mod placement;
mod probes;
pub(crate) mod task;
#[cfg(test)]
mod tests;

pub use self::inquiry::ask;
use crate::operator::{Diagnosis, State};

impl Diagnosis {
    pub(crate) fn new(state: State, cause: &str, message: impl Into<String>) -> Self {
        Self { state, cause: cause.to_owned(), message: message.into(), fixes: Vec::new() }
    }

    fn fix(mut self, fix: impl Into<String>) -> Self {
        let fix = fix.into();
        if !self.fixes.contains(&fix) {
            self.fixes.push(fix);
        }
        self
    }
}

/// `head: detail`, or `head` if there is no detail.
fn with(head: impl Into<String>, detail: &str) -> String {
    let (head, detail) = (head.into(), detail.trim());
    if detail.is_empty() { head } else { format!("{head}: {detail}") }
}

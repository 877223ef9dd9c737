//! Why a pod is not running, and what would fix it. Pure.
//!
//! | module | job |
//! |---|---|
//! | `pending` | For a pod with no task. |
//! | `task` | For a pod whose task cannot start, cannot be reached, or has ended. |
//! | `containers` | For a pod that the kubelet has reported on. |
//! | `resize` | For a running pod whose resize is not done. |
//! | `unsupported` | For a pod that asks for something that its node's runtime lacks. |

pub(crate) mod containers;
pub(crate) mod pending;
mod resize;
pub(crate) mod task;
mod unsupported;

use crate::report::{Diagnosis, PodHealth};

impl Diagnosis {
    pub(crate) fn new(state: PodHealth, cause: &str, message: impl Into<String>) -> Self {
        Self { state, cause: cause.to_owned(), message: message.into(), fixes: Vec::new() }
    }

    pub(crate) fn fix(mut self, fix: impl Into<String>) -> Self {
        let fix = fix.into();
        if !self.fixes.contains(&fix) {
            self.fixes.push(fix);
        }
        self
    }
}

/// `head: detail`, or `head` if there is no detail.
fn with_detail(head: impl Into<String>, detail: &str) -> String {
    let (head, detail) = (head.into(), detail.trim());
    if detail.is_empty() { head } else { format!("{head}: {detail}") }
}

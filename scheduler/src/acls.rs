//! Finds out which ACLs the framework's principal lacks, and tells the operator.
//!
//! A master's ACLs change only when it restarts, so what is found holds until the next subscription.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use mesolet_proto::acl::{Acl, Visibility};
use mesolet_proto::client::{self, MasterClient};
use mesolet_proto::v1::FrameworkId;
use tracing::{debug, warn};

/// Each check makes the master serialise its whole state.
const MAX_CHECKS: u32 = 5;
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// The ACLs that are known to be missing. Clones share them.
#[derive(Clone, Default)]
pub struct MissingAcls(Arc<Mutex<BTreeSet<Acl>>>);

impl MissingAcls {
    fn lock(&self) -> MutexGuard<'_, BTreeSet<Acl>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn insert(&self, acl: Acl) {
        if self.lock().insert(acl) {
            warn!("{}", describe(acl));
        }
    }

    pub(crate) fn insert_if_forbidden(&self, error: &client::Error) {
        if let client::Error::Forbidden { acl, .. } = error {
            self.insert(*acl);
        }
    }

    pub(crate) fn contains(&self, acl: Acl) -> bool {
        self.lock().contains(&acl)
    }

    pub(crate) fn clear(&self) {
        self.lock().clear();
    }

    /// One message for each, with what it costs and the way out.
    pub fn messages(&self) -> Vec<String> {
        self.lock().iter().copied().map(describe).collect()
    }
}

pub(crate) fn describe(acl: Acl) -> String {
    let effect = match acl {
        Acl::ViewFrameworks => "the master hides this framework, with its executors and tasks",
        Acl::ViewExecutors => "the master hides this framework's executors, so the next scheduler cannot use them",
        Acl::ViewTasks => "the master hides this framework's tasks, so a restore of etcd may run a finished pod again",
        Acl::ViewRoles => "the master hides the role's reservations, so no volume is created or deleted",
        Acl::GetMaintenanceSchedules => "the master hides its maintenance schedule, so no pod leaves before a window",
        Acl::ReserveResources | Acl::CreateVolumes => "the master refuses to create volumes",
        Acl::UnreserveResources | Acl::DestroyVolumes => "the master refuses to free volumes",
        Acl::RunTasks => "the master or an agent refuses to run tasks as root",
        _ => "Mesos refuses a call",
    };
    format!("{effect}; {}", acl.advice())
}

/// Checks that the master shows the framework all of its own state: when it subscribes, and again once a task runs.
pub(crate) struct VisibilityCheck {
    master: MasterClient,
    role: String,
    framework: FrameworkId,
    checks_left: u32,
    /// The check in progress has failed, or a task has been seen running since it began.
    check_again: bool,
    in_progress: Option<BoxFuture<'static, Result<Visibility, client::Error>>>,
}

impl VisibilityCheck {
    /// The framework must be subscribed.
    pub(crate) fn start(master: MasterClient, framework: FrameworkId, role: String) -> Self {
        let mut check =
            Self { master, role, framework, checks_left: MAX_CHECKS, check_again: false, in_progress: None };
        check.begin();
        check
    }

    pub(crate) fn handle_task_running(&mut self) {
        self.check_again = self.in_progress.is_some();
        if !self.check_again {
            self.begin();
        }
    }

    fn begin(&mut self) {
        let Some(checks_left) = self.checks_left.checked_sub(1) else { return };
        // The first two, on subscribing and for the first task, are made at once.
        let delay = CHECK_INTERVAL * (MAX_CHECKS - self.checks_left).saturating_sub(1);
        let (master, framework, role) = (self.master.clone(), self.framework.clone(), self.role.clone());
        let check = async move {
            tokio::time::sleep(delay).await;
            Ok(master.state_of(&framework, Some(&role)).await?.1)
        };
        (self.checks_left, self.in_progress) = (checks_left, Some(check.boxed()));
    }

    /// The ACLs that the next check finds missing. Cancel-safe.
    pub(crate) async fn next(&mut self) -> BTreeSet<Acl> {
        let Some(check) = &mut self.in_progress else { return std::future::pending().await };
        let result = check.await.inspect_err(|error| debug!("cannot check what the master's ACLs hide: {error}"));
        self.in_progress = None;
        self.check_again |= result.is_err();
        let Visibility { missing, shows_tasks } = result.unwrap_or_default();
        if shows_tasks || missing.iter().any(|acl| *acl != Acl::ViewRoles) {
            self.checks_left = 0;
        }
        if std::mem::take(&mut self.check_again) {
            self.begin();
        }
        missing
    }
}

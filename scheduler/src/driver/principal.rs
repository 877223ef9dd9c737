//! Keeps a framework going when `--principal` is added, changed or removed.
//!
//! Mesos lets no framework change the principal in its `FrameworkInfo`. But a master that does not authenticate
//! frameworks takes the former one, whatever the credentials, which then serve only the operator API.

use futures::FutureExt;
use futures::future::BoxFuture;
use mesolet_proto::client::MasterClient;
use mesolet_proto::v1::FrameworkId;
use mesolet_proto::v1::master::call::Type::GetFrameworks;

/// The principal, if any, under which a framework is registered.
pub(super) type Registered = Option<String>;

pub(super) enum Principal {
    /// That of `--principal`. Left when the master refuses the change.
    Configured,
    /// Left when the master has said which one is registered.
    LookingUp(BoxFuture<'static, Registered>),
    /// If the master refuses this one too, the scheduler stops.
    Former(Registered),
}

impl Principal {
    /// ACLs may hide the framework. Adding a principal is the usual change, so it is then taken to have none.
    pub(super) fn look_up(master: MasterClient, framework: Option<FrameworkId>) -> Self {
        let look_up = async move {
            let frameworks = master.call(GetFrameworks).await.ok()?.get_frameworks?.frameworks;
            frameworks.into_iter().map(|it| it.framework_info).find(|info| info.id == framework)?.principal
        };
        Self::LookingUp(look_up.boxed())
    }

    pub(super) fn is_known(&self) -> bool {
        !matches!(self, Self::LookingUp(_))
    }

    /// Returns when a look-up ends. Cancel-safe.
    pub(super) async fn next_former(&mut self) -> Registered {
        let Self::LookingUp(look_up) = self else { return std::future::pending().await };
        let former = look_up.await;
        *self = Self::Former(former.clone());
        former
    }
}

pub(crate) fn describe(principal: &Registered) -> String {
    principal.as_ref().map_or("no principal".to_owned(), |name| format!("the principal {name:?}"))
}

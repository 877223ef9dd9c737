//! Keeps a framework going when `--principal` is added, changed or removed.
//!
//! Mesos lets no framework change the principal in its `FrameworkInfo`. But a master that does not authenticate
//! frameworks takes the former one, whatever the credentials, which then serve only the operator API.

use futures::FutureExt;
use futures::future::BoxFuture;
use mesolet_proto::client::{self, MasterClient};
use mesolet_proto::v1::FrameworkId;
use mesolet_proto::v1::master::call::Type::GetFrameworks;

/// The principal, if any, under which a framework is registered.
pub(super) type Registered = Option<String>;

pub(super) enum Principal {
    /// That of `--principal`. Left when the master refuses the change.
    Configured,
    /// Left when the master has said which one is registered.
    LookingUp(BoxFuture<'static, Result<Registered, client::Error>>),
    /// If the master refuses this one too, the scheduler stops.
    Former(Registered),
}

impl Principal {
    /// ACLs may hide the framework. Adding a principal is the usual change, so it is then taken to have none.
    pub(super) fn look_up(master: MasterClient, framework: Option<FrameworkId>) -> Self {
        let look_up = async move {
            let frameworks = match master.call(GetFrameworks).await {
                Err(error) if error.is_denied() => Vec::new(),
                answer => answer?.get_frameworks.unwrap_or_default().frameworks,
            };
            let found = frameworks.into_iter().map(|it| it.framework_info).find(|info| info.id == framework);
            Ok(found.and_then(|info| info.principal))
        };
        Self::LookingUp(look_up.boxed())
    }

    pub(super) fn is_known(&self) -> bool {
        !matches!(self, Self::LookingUp(_))
    }

    /// Returns when a look-up ends. After a failure, the master's next refusal starts another. Cancel-safe.
    pub(super) async fn next_former(&mut self) -> Result<Registered, client::Error> {
        let Self::LookingUp(look_up) = self else { return std::future::pending().await };
        let former = look_up.await;
        *self = former.as_ref().map_or(Self::Configured, |former| Self::Former(former.clone()));
        former
    }
}

pub(crate) fn describe(principal: &Registered) -> String {
    principal.as_ref().map_or("no principal".to_owned(), |name| format!("the principal {name:?}"))
}

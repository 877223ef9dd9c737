//! The operator's port, and its line to the scheduler's loop.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::http::StatusCode;
use jiff::Timestamp;
use mesolet_daemon::LocalUsers;
use mesolet_proto::client::MasterClient;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::guard::Guard;
use super::listen::{Certificate, Server};
use super::metrics::Metrics;
use super::scene::Lookout;
use super::{Inside, api};
use crate::operator::{Leader, Password, Posting};
use crate::{Error, Framework};

const MAX_WAITING: usize = 16;
const PATIENCE: Duration = Duration::from_secs(10);

/// Run inside the scheduler's loop, which owns all state.
type Question = Box<dyn FnOnce(&Inside) + Send>;
pub(super) type Refusal = (StatusCode, String);

pub struct ConsoleOptions {
    pub listen: SocketAddr,
    /// With none, only `users` and `trusted` get more than health and metrics.
    pub password: Option<Password>,
    /// Its file, and that of its key.
    pub certificate: Option<(PathBuf, PathBuf)>,
    pub users: LocalUsers,
    pub trusted: Vec<IpAddr>,
    /// Where browsers find the dashboard, if not at `listen`.
    pub url: Option<String>,
    pub mesos_ui: MesosUi,
    pub profiling: bool,
    /// They are served as they are, so they must hold no secret.
    pub settings: BTreeMap<String, String>,
}

/// Where the dashboard's links to sandboxes lead.
#[derive(Clone, Debug)]
pub enum MesosUi {
    /// To the leading master, by the name that it gives itself.
    Leader,
    At(String),
    None,
}

/// It answers from the start, so that a scheduler that stands by can be seen to be healthy.
pub struct Console {
    pub(super) host: String,
    pub(super) url: String,
    /// `HOST:PORT`, for the operators' commands.
    address: String,
    mesos_ui: MesosUi,
    shared: Arc<Shared>,
    questions: mpsc::Receiver<Question>,
    _server: AbortOnDropHandle<Infallible>,
}

pub(super) struct Shared {
    ask: mpsc::Sender<Question>,
    /// Set once the scheduler leads.
    lookout: OnceLock<Arc<Lookout>>,
    pub(super) settings: BTreeMap<String, String>,
    pub(super) profiling: bool,
    pub(super) metrics: Metrics,
}

impl Console {
    pub async fn start(options: ConsoleOptions) -> Result<Self, Error> {
        let ConsoleOptions { listen, password, certificate, users, trusted, url, mesos_ui, profiling, settings } =
            options;
        let certificate = certificate.map(Certificate::open).transpose();
        let certificate = certificate.map_err(|error| Error::Operator(format!("--listen-cert-file: {error}")))?;
        let failed = |cause| Error::Listen { address: listen, flag: "--listen", cause };
        let listener = TcpListener::bind(listen).await.map_err(failed)?;
        let bound = listener.local_addr().map_err(failed)?;
        tracing::info!("listening on {bound}");
        let tls = password.is_some() && certificate.is_some();
        let closed = !tls && trusted.is_empty();
        if closed && !bound.ip().is_loopback() && users.netns.is_none() {
            let lacking = if password.is_none() { "--listen-password-file" } else { "--listen-cert-file" };
            tracing::warn!("with no {lacking}, only health and metrics are served beyond loopback");
        }
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned();
        let address = match bound.ip().is_unspecified() {
            true if closed => SocketAddr::from((Ipv4Addr::LOCALHOST, bound.port())).to_string(),
            true => format!("{host}:{}", bound.port()),
            false => bound.to_string(),
        };
        let url = url.unwrap_or_else(|| format!("{}://{address}/", if tls { "https" } else { "http" }));
        let (ask, questions) = mpsc::channel(MAX_WAITING);
        let shared = Arc::new(Shared { ask, lookout: OnceLock::new(), settings, profiling, metrics: Metrics::new() });
        let routes = api::routes(shared.clone(), Guard::new(password, trusted, &url));
        let _server = AbortOnDropHandle::new(tokio::spawn(Server { routes, users, certificate }.run(listener)));
        Ok(Self { host, url, address, mesos_ui, shared, questions, _server })
    }

    pub(super) fn posting(&self, framework: &Framework) -> BTreeMap<String, String> {
        Posting::annotations(framework.masters.to_string(), self.host.clone(), self.address.clone())
    }

    pub(super) fn lookout(&self, framework: &Framework, has_api: bool) -> Result<Lookout, Error> {
        let (host, dashboard, version) = (self.host.clone(), self.url.clone(), env!("CARGO_PKG_VERSION").to_owned());
        Ok(Lookout {
            framework: framework.name.clone(),
            role: framework.policy.role.clone(),
            masters: framework.masters.to_string(),
            leader: Leader { host, version, since: Timestamp::now(), dashboard },
            mesos_ui: self.mesos_ui.clone(),
            defaults: framework.policy.default_requests,
            has_api,
            tls: framework.speaks_tls(),
            master: MasterClient::new(framework.masters.clone(), &framework.client)?,
            kept: <_>::default(),
        })
    }

    /// From now on the scheduler counts as leading, and must take its questions.
    pub(super) fn lead(&self, lookout: Lookout) {
        self.shared.lookout.get_or_init(|| Arc::new(lookout));
    }

    pub(super) fn metrics(&self) -> &Metrics {
        &self.shared.metrics
    }

    /// Cancel-safe.
    pub(super) async fn next_question(&mut self) -> Option<Question> {
        self.questions.recv().await
    }
}

impl Shared {
    pub(super) fn lookout(&self) -> Result<&Arc<Lookout>, Refusal> {
        self.lookout.get().ok_or_else(|| {
            unavailable("this scheduler is standing by, or still starting; try again, or ask the leader")
        })
    }

    pub(super) fn leads(&self) -> bool {
        self.lookout.get().is_some()
    }

    pub(super) async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Inside) -> T + Send + 'static,
    ) -> Result<T, Refusal> {
        self.lookout()?;
        let (reply, answer) = oneshot::channel();
        let asked = self.ask.try_send(Box::new(move |inside| drop(reply.send(question(inside)))));
        let answer = async { asked.ok().and(tokio::time::timeout(PATIENCE, answer).await.ok())?.ok() };
        answer.await.ok_or_else(|| unavailable("the scheduler is not keeping up"))
    }
}

pub(super) fn unavailable(cause: &str) -> Refusal {
    (StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n"))
}

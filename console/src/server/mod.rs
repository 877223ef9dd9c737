//! The scheduler's `--listen` port, which the manual calls the operator's port.
//!
//! | module | job |
//! |---|---|
//! | `listener` | Accepts connections, in plain HTTP and in TLS. |
//! | `auth` | The port's password, and who may read more than health and metrics. |
//! | `routes` | The paths, among them those of the web page in `dashboard/`. |
//! | `search` | Filters, sorts and pages the lists of pods and agents. |

mod auth;
mod listener;
mod routes;
mod search;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use mesolet_daemon::{LocalUsers, tls};
use mesolet_scheduler::ConsoleAddress;
use mesolet_scheduler::inspect::Inspector;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use self::auth::AccessPolicy;
pub use self::auth::{InvalidPassword, Password};
use self::listener::{Certificate, Listener};
use self::routes::RouteState;
use crate::reporter::{MesosUi, Reporter};

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error("--listen-cert-file: {0}")]
    Certificate(tls::Error),
    #[error("cannot listen on {address}: {cause}; choose another address with --listen")]
    Listen { address: SocketAddr, cause: io::Error },
}

pub struct ServerOptions {
    pub listen: SocketAddr,
    /// With none, only `users` and `trusted` get more than health and metrics.
    pub password: Option<Password>,
    /// The files of the certificate and of its key.
    pub certificate: Option<(PathBuf, PathBuf)>,
    pub users: LocalUsers,
    /// Addresses that need no password.
    pub trusted: Vec<IpAddr>,
    /// Where browsers find the dashboard, if not at `listen`.
    pub url: Option<String>,
    pub mesos_ui: MesosUi,
    pub profiling: bool,
    /// The scheduler's flags, by name. `/configz` serves them as they are, so they must hold no secret.
    pub settings: BTreeMap<String, String>,
}

/// Serves until it is dropped. It starts before the scheduler leads, so that a standby can be seen to be healthy.
pub struct ConsoleServer {
    pub address: ConsoleAddress,
    _task: AbortOnDropHandle<Infallible>,
}

impl ConsoleServer {
    pub async fn start(options: ServerOptions, scheduler: Inspector) -> Result<Self, ServerError> {
        let ServerOptions { listen, password, users, trusted, url, mesos_ui, profiling, settings, .. } = options;
        let certificate = options.certificate.map(Certificate::open).transpose().map_err(ServerError::Certificate)?;
        let failed = |cause| ServerError::Listen { address: listen, cause };
        let listener = TcpListener::bind(listen).await.map_err(failed)?;
        let bound = listener.local_addr().map_err(failed)?;
        tracing::info!("listening on {bound}");
        let tls = password.is_some() && certificate.is_some();
        let local_only = !tls && trusted.is_empty();
        if local_only && !bound.ip().is_loopback() && users.netns.is_none() {
            let missing = if password.is_none() { "--listen-password-file" } else { "--listen-cert-file" };
            tracing::warn!("with no {missing}, only health and metrics are served beyond loopback");
        }
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned();
        let address = match bound.ip().is_unspecified() {
            true if local_only => SocketAddr::from((Ipv4Addr::LOCALHOST, bound.port())).to_string(),
            true => format!("{host}:{}", bound.port()),
            false => bound.to_string(),
        };
        let url = url.unwrap_or_else(|| format!("{}://{address}/", if tls { "https" } else { "http" }));
        let access = AccessPolicy::new(password, trusted, &url);
        let address = ConsoleAddress { host, address, url };
        let reporter = Reporter::new(scheduler, address.clone(), mesos_ui);
        let routes = routes::router(RouteState { reporter, settings, profiling }, access);
        let task = tokio::spawn(Arc::new(Listener { routes, users, certificate }).run(listener));
        Ok(Self { address, _task: AbortOnDropHandle::new(task) })
    }
}

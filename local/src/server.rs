//! The listening socket of a master or an agent, and the tasks that serve it.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::extract::connect_info::Connected;
use axum::routing::get;
use axum::serve::IncomingStream;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::Error;
use crate::access::{self, Access, Client, Guard};
use crate::faults::Faults;

/// The release whose behaviour the local Mesos follows.
pub(crate) const MESOS_VERSION: &str = "1.12.0";
const MAX_CALL_BYTES: usize = 64 << 20;
/// How long a request that is under way may keep a stopping server.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// Whether a master or an agent is a process of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hosting {
    Standalone,
    /// Keeps no records, and takes its executors with it.
    Embedded,
}

pub(crate) struct Socket {
    listener: TcpListener,
    guard: Arc<Guard>,
    /// Where others reach it.
    pub address: SocketAddr,
    pub hostname: String,
}

impl Socket {
    pub(crate) async fn bind(address: SocketAddr, hostname: Option<String>, access: Access) -> Result<Self, Error> {
        let guard = Arc::new(Guard::new(access)?);
        let refused = |cause| Error::Listen { address, cause };
        let listener = TcpListener::bind(address).await.map_err(refused)?;
        let mut address = listener.local_addr().map_err(refused)?;
        let hostname = hostname.unwrap_or_else(|| match nix::unistd::gethostname() {
            Ok(name) if !address.ip().is_loopback() => name.to_string_lossy().into_owned(),
            _ => "localhost".to_owned(),
        });
        if address.ip().is_unspecified() {
            let found = tokio::net::lookup_host((hostname.as_str(), 0)).await.into_iter().flatten();
            address.set_ip(found.map(|it| it.ip()).find(|ip| ip.is_ipv4()).unwrap_or(Ipv4Addr::LOCALHOST.into()));
        }
        Ok(Self { listener, guard, address, hostname })
    }

    pub(crate) fn serve(self, routes: Router, faults: Faults) -> Server {
        let routes = routes.route("/health", get(async || ())).merge(faults.routes());
        let (address, stop) = (self.address, CancellationToken::new());
        let admit = axum::middleware::from_fn_with_state(self.guard.clone(), access::admit);
        let routes = routes.layer(DefaultBodyLimit::max(MAX_CALL_BYTES)).layer(admit);
        let serving = axum::serve(self, routes.into_make_service_with_connect_info::<Client>())
            .with_graceful_shutdown(stop.clone().cancelled_owned());
        Server { address, faults, stop, task: AbortOnDropHandle::new(tokio::spawn(serving.into_future())) }
    }
}

impl axum::serve::Listener for Socket {
    type Io = TcpStream;
    type Addr = Client;

    async fn accept(&mut self) -> (TcpStream, Client) {
        loop {
            let (stream, peer) = axum::serve::Listener::accept(&mut self.listener).await;
            if let Some(client) = self.guard.identify(&stream, peer.ip()) {
                _ = stream.set_nodelay(true);
                return (stream, client);
            }
        }
    }

    fn local_addr(&self) -> io::Result<Client> {
        Ok(Client::Allowed)
    }
}

impl Connected<IncomingStream<'_, Socket>> for Client {
    fn connect_info(stream: IncomingStream<'_, Socket>) -> Self {
        stream.remote_addr().clone()
    }
}

pub(crate) struct Server {
    pub address: SocketAddr,
    faults: Faults,
    stop: CancellationToken,
    task: AbortOnDropHandle<io::Result<()>>,
}

impl Server {
    pub(crate) async fn stop(mut self) {
        self.hang_up();
        _ = tokio::time::timeout(STOP_TIMEOUT, &mut self.task).await;
    }

    fn hang_up(&self) {
        self.stop.cancel();
        self.faults.break_all();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.hang_up();
    }
}

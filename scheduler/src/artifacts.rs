//! How agents get the executor: installed, or this program itself, served to the Mesos fetcher under its content hash.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use mesolet_contract::digest::{THIS_PROGRAM, sha256};
use mesolet_contract::{Artifact, Program, sandbox};
use mesolet_daemon::connections;
use mesolet_pod::{Bytes, Mebibytes};
use mesolet_proto::v1::MasterInfo;
use tokio_util::io::ReaderStream;
use tokio_util::task::AbortOnDropHandle;

use crate::Error;

const CHUNK_BYTES: usize = 64 << 10;
/// Anyone who reaches the port may connect, and each download takes two of the scheduler's descriptors.
const MAX_CONNECTIONS: usize = 128;
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub enum ExecutorSource {
    /// A path on every agent.
    Installed(String),
    Served {
        /// By default any port, on the address from which the master is reached.
        listen: Option<SocketAddr>,
        /// The `HOST:PORT` that agents must use instead, as behind NAT.
        advertise: Option<String>,
        /// Other programs to serve: each with its path in a sandbox, and its path on this machine.
        helpers: Vec<(String, PathBuf)>,
    },
}

/// Gives agents the executor as an [`ExecutorSource`] says. Any HTTP server runs until this is dropped.
pub struct ExecutorProvider {
    source: ExecutorSource,
    /// The executor first, and then the helpers. Empty if the executor is installed.
    files: Vec<Arc<ServedFile>>,
    server: Option<Server>,
    warned: bool,
}

/// A program that agents fetch.
struct ServedFile {
    name: String,
    sha256: String,
    /// Held open, so that the served bytes keep their hash when a package upgrade replaces the file.
    file: File,
}

struct Server {
    address: SocketAddr,
    _task: AbortOnDropHandle<Infallible>,
}

impl ExecutorProvider {
    pub async fn new(source: ExecutorSource) -> Result<Self, Error> {
        let (mut files, mut server) = (Vec::new(), None);
        if let ExecutorSource::Served { listen, helpers, .. } = source.clone() {
            let all = [("mesolet".to_owned(), THIS_PROGRAM.into())].into_iter().chain(helpers);
            files = run_blocking(|| all.map(|(name, path)| ServedFile::open(name, &path)).collect()).await?;
            server = listen.map(|address| Server::start(address, &files)).transpose()?;
        }
        Ok(Self { source, files, server, warned: false })
    }

    pub(super) async fn executor_sha256(&self) -> Result<String, Error> {
        match self.files.first() {
            Some(executor) => Ok(executor.sha256.clone()),
            None => run_blocking(|| sha256(File::open(THIS_PROGRAM)?)).await,
        }
    }

    /// The most that an executor's sandbox holds, with these programs in it.
    pub(super) fn max_sandbox_size(&self) -> Result<Mebibytes, Error> {
        let size = |metadata: io::Result<fs::Metadata>| metadata.map(|it| it.len()).map_err(Error::ServeExecutor);
        let fetched = self.files.iter().map(|served| size(served.file.metadata())).sum::<Result<u64, _>>()?;
        Ok(sandbox::max_size(Bytes(size(fs::metadata(THIS_PROGRAM))?), Bytes(fetched)))
    }

    /// The program that agents of this master must run. By default it is served on the local address that routes to
    /// the address in `master`: agents reach that network, which is not true of a `--master localhost:5050`.
    pub fn program(&mut self, master: Option<&MasterInfo>) -> Result<Program, Error> {
        let Self { source, files, server, warned } = self;
        let advertise = match source {
            ExecutorSource::Installed(path) => return Ok(Program::Installed(path.clone())),
            ExecutorSource::Served { advertise, .. } => advertise,
        };
        let own_address = || {
            let unknown = || io::Error::other("there is no route to the master's own address, so give --fetch-listen");
            master.and_then(source_address).ok_or_else(|| Error::ServeExecutor(unknown()))
        };
        let mut address = match server {
            Some(server) => server.address,
            None => server.insert(Server::start((own_address()?, 0).into(), files)?).address,
        };
        if address.ip().is_unspecified() && advertise.is_none() {
            address.set_ip(own_address()?);
        }
        if !cfg!(target_feature = "crt-static") && !address.ip().is_loopback() && !std::mem::replace(warned, true) {
            tracing::warn!(
                "this mesolet is dynamically linked, so it runs only on agents with a C library as new as this \
                 machine's; use a static build (make build), or --executor-path"
            );
        }
        let host = advertise.clone().unwrap_or(address.to_string());
        let artifact =
            |file: &ServedFile| Artifact { url: format!("http://{host}{}", file.route()), sha256: file.sha256.clone() };
        let helpers = files[1..].iter().map(|file| (file.name.clone(), artifact(file))).collect();
        Ok(Program::Fetched { executor: artifact(&files[0]), helpers, cache: true })
    }
}

impl Server {
    fn start(address: SocketAddr, files: &[Arc<ServedFile>]) -> Result<Self, Error> {
        let bind = || {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            Ok((listener.local_addr()?, tokio::net::TcpListener::from_std(listener)?))
        };
        let (address, listener) = bind().map_err(|cause| Error::FetchListen { address, cause })?;
        tracing::info!("serving the executor to agents on {address}");
        let route = |all: Router, file: Arc<ServedFile>| all.route(&file.route(), get(move || file.clone().send()));
        let routes = files.iter().cloned().fold(Router::new(), route);
        let handler = move |stream| serve_connection(stream, routes.clone());
        let serve = connections::accept("--fetch-listen", listener, MAX_CONNECTIONS, handler);
        Ok(Self { address, _task: AbortOnDropHandle::new(tokio::spawn(serve)) })
    }
}

impl ServedFile {
    fn open(name: String, path: &Path) -> io::Result<Arc<Self>> {
        let with_path = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
        let file = File::open(path).map_err(with_path)?;
        Ok(Arc::new(Self { sha256: sha256(&file).map_err(with_path)?, name, file }))
    }

    fn route(&self) -> String {
        format!("/sha256/{}/{}", self.sha256, self.name)
    }

    /// The fetcher caches a file only if the response has a Content-Length.
    async fn send(self: Arc<Self>) -> Result<Response, StatusCode> {
        // Reopen the file, so that each download has its own offset.
        let file = tokio::fs::File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd())).await;
        let file = file.or(Err(StatusCode::INTERNAL_SERVER_ERROR))?;
        let length = file.metadata().await.or(Err(StatusCode::INTERNAL_SERVER_ERROR))?.len();
        let headers =
            [(header::CONTENT_LENGTH, length.to_string()), (header::CONTENT_TYPE, "application/octet-stream".into())];
        Ok((headers, Body::from_stream(ReaderStream::with_capacity(file, CHUNK_BYTES))).into_response())
    }
}

async fn serve_connection(stream: tokio::net::TcpStream, routes: Router) {
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).keep_alive(false).max_buf_size(CHUNK_BYTES);
    let exchange = server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
    _ = tokio::time::timeout(DOWNLOAD_TIMEOUT, exchange).await;
}

async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|panic| Err(panic.into())).map_err(Error::ServeExecutor)
}

/// Connecting a UDP socket only asks the kernel for a route: nothing is sent.
fn source_address(master: &MasterInfo) -> Option<IpAddr> {
    let advertised = master.address.as_ref().and_then(|address| address.ip().parse().ok());
    // The older field is in network order.
    let master = advertised.unwrap_or(IpAddr::from(master.ip.to_le_bytes()));
    let any = if master.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((master, 5050)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpSocket, TcpStream};

    use super::*;

    #[tokio::test]
    async fn an_agent_is_served_while_another_client_holds_every_connection_and_reads_nothing() {
        let program = tempfile::NamedTempFile::new().unwrap();
        program.as_file().set_len(32 << 20).unwrap();
        let files = vec![ServedFile::open("mesolet".to_owned(), program.path()).unwrap()];
        let server = Server::start(([127, 0, 0, 1], 0).into(), &files).unwrap();
        let request = format!("GET {} HTTP/1.0\r\n\r\n", files[0].route());
        let mut stuck = Vec::new();
        for _ in 0..MAX_CONNECTIONS {
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind(([127, 0, 0, 2], 0).into()).and_then(|()| socket.set_recv_buffer_size(4096)).unwrap();
            let mut stream = socket.connect(server.address).await.unwrap();
            stream.write_all(request.as_bytes()).await.unwrap();
            stream.read_u8().await.unwrap();
            stuck.push(stream);
        }
        let (mut agent, mut response) = (TcpStream::connect(server.address).await.unwrap(), Vec::new());
        agent.write_all(request.as_bytes()).await.unwrap();
        agent.read_to_end(&mut response).await.unwrap();
        assert!(response.starts_with(b"HTTP/1.0 200") && response.len() > 32 << 20);
    }
}

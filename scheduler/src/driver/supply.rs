//! How agents get the executor: installed, or this very program, served to the Mesos fetcher under its content hash.

use std::fs::File;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use mesolet_contract::Program;
use mesolet_proto::v1::MasterInfo;
use sha2::{Digest, Sha256};
use tokio_util::io::ReaderStream;
use tokio_util::task::AbortOnDropHandle;

use crate::Error;

/// It stays the running program when the file is replaced by an upgrade.
const THIS_PROGRAM: &str = "/proc/self/exe";
const CHUNK: usize = 256 << 10;

#[derive(Clone, Debug)]
pub enum Supply {
    /// A path on every agent.
    Installed(String),
    Served {
        /// By default any port, on the address from which the master is reached.
        listen: Option<SocketAddr>,
        /// What agents must ask for instead, as behind NAT: `HOST:PORT`.
        advertise: Option<String>,
        /// Other programs to serve: the path of each in a sandbox, and here.
        helpers: Vec<(String, PathBuf)>,
    },
}

pub(super) enum Supplier {
    Installed(String),
    Served { files: Files, advertise: Option<String>, server: Option<Server>, warned: bool },
}

/// This program first.
type Files = Vec<Arc<Served>>;

pub(super) struct Served {
    name: String,
    route: String,
    /// Held open, so that what is served keeps its hash when a package upgrade replaces the file.
    file: File,
}

pub(super) struct Server {
    address: SocketAddr,
    _task: AbortOnDropHandle<io::Result<()>>,
}

impl Supplier {
    pub(super) async fn new(supply: Supply) -> Result<Self, Error> {
        let (listen, advertise, helpers) = match supply {
            Supply::Installed(path) => return Ok(Self::Installed(path)),
            Supply::Served { listen, advertise, helpers } => (listen, advertise, helpers),
        };
        let all = [("mesolet".to_owned(), THIS_PROGRAM.into())].into_iter().chain(helpers);
        let open =
            move || all.map(|(name, path)| Served::open(name, &path).map(Arc::new)).collect::<io::Result<Files>>();
        let files =
            tokio::task::spawn_blocking(open).await.unwrap_or_else(|panic| Err(panic.into())).map_err(Error::Supply)?;
        let server = listen.map(|address| Server::start(address, &files)).transpose()?;
        Ok(Self::Served { files, advertise, server, warned: false })
    }

    /// The address that a master gives itself is one that its agents reach, which `--master localhost:5050` is not.
    pub(super) fn program(&mut self, master: Option<&MasterInfo>) -> Result<Program, Error> {
        let (files, advertise, server, warned) = match self {
            Self::Installed(path) => return Ok(Program::Installed(path.clone())),
            Self::Served { files, advertise, server, warned } => (files, advertise, server, warned),
        };
        let own_address = || {
            let unknown = || io::Error::other("there is no route to the master's own address, so give --fetch-listen");
            master.and_then(source_address).ok_or_else(|| Error::Supply(unknown()))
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
        let mut urls = files.iter().map(|file| (file.name.clone(), format!("http://{host}{}", file.route)));
        Ok(Program::Fetched { url: urls.next().unwrap_or_default().1, helpers: urls.collect() })
    }
}

impl Server {
    fn start(address: SocketAddr, files: &Files) -> Result<Self, Error> {
        let bind = || {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            Ok((listener.local_addr()?, tokio::net::TcpListener::from_std(listener)?))
        };
        let (address, listener) = bind().map_err(|cause| Error::Listen { address, flag: "--fetch-listen", cause })?;
        tracing::info!("serving the executor to agents on {address}");
        let route =
            |routes: Router, file: Arc<Served>| routes.route(&file.route.clone(), get(move || file.clone().send()));
        let serve = axum::serve(listener, files.iter().cloned().fold(Router::new(), route)).into_future();
        Ok(Self { address, _task: AbortOnDropHandle::new(tokio::spawn(serve)) })
    }
}

impl Served {
    fn open(name: String, path: &Path) -> io::Result<Self> {
        let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
        let (mut file, mut digest, mut chunk) = (File::open(path).map_err(named)?, Sha256::new(), vec![0; CHUNK]);
        while let length @ 1.. = file.read(&mut chunk).map_err(named)? {
            digest.update(&chunk[..length]);
        }
        Ok(Self { route: format!("/sha256/{}/{name}", hex::encode(digest.finalize())), name, file })
    }

    /// The fetcher caches only what has a length.
    async fn send(self: Arc<Self>) -> Result<Response, StatusCode> {
        // Opened anew, for a position of its own.
        let file = tokio::fs::File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd())).await;
        let file = file.or(Err(StatusCode::INTERNAL_SERVER_ERROR))?;
        let length = file.metadata().await.or(Err(StatusCode::INTERNAL_SERVER_ERROR))?.len();
        let headers =
            [(header::CONTENT_LENGTH, length.to_string()), (header::CONTENT_TYPE, "application/octet-stream".into())];
        Ok((headers, Body::from_stream(ReaderStream::with_capacity(file, CHUNK))).into_response())
    }
}

/// Connecting a UDP socket only asks the kernel for a route: nothing is sent.
fn source_address(master: &MasterInfo) -> Option<IpAddr> {
    let written = master.address.as_ref().and_then(|address| address.ip().parse().ok());
    // The older field is in network order.
    let master = written.unwrap_or(IpAddr::from(master.ip.to_le_bytes()));
    let any = if master.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((master, 5050)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

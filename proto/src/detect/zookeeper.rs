//! Asks ZooKeeper which master leads.
//!
//! A lookup is two reads in a session of its own. It sets no watch: a client learns of a failover when its
//! subscription ends, and looks again.
//!
//! The protocol is written by hand because `zookeeper-client` 0.11 measured worse. It reports a refused connection, a
//! server with no quorum, a frozen server and another protocol on the port alike, as "no available hosts". It also has
//! no limit on a packet: a server that sent 256 MiB made the process grow by as much, where this code reads four bytes.

use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Error;
use crate::v1::MasterInfo;
use crate::{DecodeError, Encoding};

const DEFAULT_PORT: u16 = 2181;
/// For each server, so that a frozen one only delays the next.
const SERVER_TIMEOUT: Duration = Duration::from_secs(5);
/// ZooKeeper's own limit on a packet is 1 MiB.
const MAX_PACKET_BYTES: u32 = 2 << 20;
/// Each master creates a znode with this prefix and a sequence number. The lowest leads.
const CANDIDATE_PREFIX: &str = "json.info_";

const GET_DATA: i32 = 4;
const GET_CHILDREN: i32 = 8;
const AUTHENTICATE: i32 = 100;
const CLOSE: i32 = -11;
const NO_NODE: i32 = -101;
const NOT_ALLOWED: [i32; 2] = [-102, -115];

#[derive(Debug, thiserror::Error)]
pub(crate) enum LookupError {
    #[error("no master is registered under {path}; is that the masters' --zk path?")]
    NoMaster { path: String },
    #[error("{}", Vec::from_iter(.0.iter().map(|(server, error)| format!("{server}: {error}"))).join("; "))]
    AllServersFailed(Vec<(String, ServerError)>),
    #[error(transparent)]
    Address(#[from] Error),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ServerError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Truncated(#[from] bytes::TryGetError),
    #[error("no answer in {SERVER_TIMEOUT:?}")]
    Timeout,
    #[error("it closed the connection, as a server with no quorum does")]
    Closed,
    #[error("it is not a ZooKeeper server")]
    NotZooKeeper,
    #[error("access is denied; check user:password@ in the URL")]
    Denied,
    #[error("ZooKeeper error {0}")]
    Code(i32),
    #[error("{znode} describes no master: {cause}")]
    NotAMaster { znode: String, cause: DecodeError },
}

/// `zk://[user:password@]host[:port],.../path`. `Display` and `Debug` leave the credentials out.
pub(super) struct Ensemble {
    servers: Vec<String>,
    path: String,
    credentials: Option<String>,
}

impl Ensemble {
    pub(super) fn ports(&self) -> Vec<u16> {
        self.servers.iter().filter_map(|server| server.rsplit_once(':')?.1.parse().ok()).collect()
    }

    pub(super) fn servers(&self) -> &[String] {
        &self.servers
    }

    pub(super) async fn leader(&self) -> Result<MasterInfo, LookupError> {
        self.masters(1).await?.pop().ok_or_else(|| LookupError::NoMaster { path: self.path.clone() })
    }

    /// The leader, and then those that would succeed it.
    pub(super) async fn masters(&self, limit: usize) -> Result<Vec<MasterInfo>, LookupError> {
        let mut failures = Vec::new();
        for server in &self.servers {
            match tokio::time::timeout(SERVER_TIMEOUT, self.ask(server, limit))
                .await
                .unwrap_or(Err(ServerError::Timeout))
            {
                Ok(masters) => return Ok(masters),
                Err(error) => failures.push((server.clone(), error)),
            }
        }
        Err(LookupError::AllServersFailed(failures))
    }

    async fn ask(&self, server: &str, limit: usize) -> Result<Vec<MasterInfo>, ServerError> {
        let mut session = ZooKeeperSession::open(server).await?;
        let masters = self.read_masters(&mut session, limit).await;
        _ = session.call(CLOSE, &[]).await;
        masters
    }

    async fn read_masters(&self, session: &mut ZooKeeperSession, limit: usize) -> Result<Vec<MasterInfo>, ServerError> {
        if let Some(credentials) = &self.credentials {
            let digest = [vec![0; 4], length_prefixed(b"digest"), length_prefixed(credentials.as_bytes())];
            session.call(AUTHENTICATE, &digest.concat()).await?;
        }
        let Some(mut listing) = session.read(GET_CHILDREN, &self.path).await? else { return Ok(Vec::new()) };
        let mut candidates = Vec::new();
        for _ in 0..listing.try_get_i32()? {
            let name = String::from_utf8_lossy(&take_length_prefixed(&mut listing)?).into_owned();
            if let Some(Ok(sequence)) = name.strip_prefix(CANDIDATE_PREFIX).map(str::parse::<i64>) {
                candidates.push((sequence, name));
            }
        }
        candidates.sort();
        let mut masters = Vec::new();
        for (_, znode) in candidates {
            // If a candidate has gone since the listing, the next one leads.
            let path = format!("{}/{znode}", self.path.trim_end_matches('/'));
            let Some(mut data) = session.read(GET_DATA, &path).await? else { continue };
            let info = Encoding::Json.decode(&take_length_prefixed(&mut data)?);
            masters.push(info.map_err(|cause| ServerError::NotAMaster { znode, cause })?);
            if masters.len() == limit {
                break;
            }
        }
        Ok(masters)
    }
}

struct ZooKeeperSession(TcpStream);

impl ZooKeeperSession {
    async fn open(server: &str) -> Result<Self, ServerError> {
        let mut session = Self(TcpStream::connect(server).await?);
        session.0.set_nodelay(true)?;
        // Protocol version and last transaction seen; timeout; no session to resume, and no password for it.
        let timeout = (SERVER_TIMEOUT.as_millis() as i32).to_be_bytes();
        session.exchange(&[&[0; 12][..], &timeout, &[0; 8], &length_prefixed(&[0; 16])].concat()).await?;
        Ok(session)
    }

    async fn read(&mut self, operation: i32, path: &str) -> Result<Option<Bytes>, ServerError> {
        const NO_WATCH: u8 = 0;
        self.call(operation, &[length_prefixed(path.as_bytes()), vec![NO_WATCH]].concat()).await
    }

    /// `None` if there is no such znode. One call is in flight at a time, so only authentication needs a special xid.
    async fn call(&mut self, operation: i32, body: &[u8]) -> Result<Option<Bytes>, ServerError> {
        let xid: i32 = if operation == AUTHENTICATE { -4 } else { 1 };
        let mut reply = self.exchange(&[&xid.to_be_bytes()[..], &operation.to_be_bytes(), body].concat()).await?;
        let (_xid, _zxid) = (reply.try_get_i32()?, reply.try_get_i64()?);
        match reply.try_get_i32()? {
            0 => Ok(Some(reply)),
            NO_NODE => Ok(None),
            code if NOT_ALLOWED.contains(&code) => Err(ServerError::Denied),
            code => Err(ServerError::Code(code)),
        }
    }

    async fn exchange(&mut self, packet: &[u8]) -> Result<Bytes, ServerError> {
        self.0.write_all(&length_prefixed(packet)).await?;
        let length = self.0.read_u32().await.map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => ServerError::Closed,
            _ => error.into(),
        })?;
        if length > MAX_PACKET_BYTES {
            return Err(ServerError::NotZooKeeper);
        }
        let mut reply = vec![0; length as usize];
        self.0.read_exact(&mut reply).await?;
        Ok(reply.into())
    }
}

fn length_prefixed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// A length of -1 stands for no data.
fn take_length_prefixed(packet: &mut Bytes) -> io::Result<Bytes> {
    let length = usize::try_from(packet.try_get_i32()?).unwrap_or(0);
    if length > packet.len() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(packet.split_to(length)) }
}

impl FromStr for Ensemble {
    type Err = Error;

    /// Parses the part after `zk://`.
    fn from_str(text: &str) -> Result<Self, Error> {
        let (credentials, address) = text.rsplit_once('@').unzip();
        let (credentials, address) = (credentials.map(str::to_owned), address.unwrap_or(text));
        let (servers, path) = address.split_once('/').ok_or(Error::ZooKeeper)?;
        let server = |server: &str| match server.rsplit_once(':').filter(|_| !server.ends_with(']')) {
            Some((host, port)) => (!host.is_empty() && port.parse::<u16>().is_ok()).then(|| server.to_owned()),
            None => (!server.is_empty()).then(|| format!("{server}:{DEFAULT_PORT}")),
        };
        let servers = servers.split(',').map(str::trim).map(server).collect::<Option<_>>().ok_or(Error::ZooKeeper)?;
        Ok(Self { servers, path: format!("/{}", path.trim_end_matches('/')), credentials })
    }
}

impl fmt::Display for Ensemble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "zk://{}{}", self.servers.join(","), self.path)
    }
}

impl fmt::Debug for Ensemble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

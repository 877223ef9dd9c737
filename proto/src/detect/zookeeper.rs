//! Asking ZooKeeper which master leads.
//!
//! A lookup is two reads in a session of its own. It sets no watch: a client learns of a failover when its
//! subscription ends, and looks again. That leaves too little of the protocol to be worth a client library.

use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Error;
use crate::Encoding;
use crate::v1::MasterInfo;

const DEFAULT_PORT: u16 = 2181;
/// For each server, so that a frozen one only delays the next.
const PATIENCE: Duration = Duration::from_secs(5);
/// ZooKeeper's own limit on a packet is 1 MiB.
const MAX_PACKET_BYTES: u32 = 2 << 20;
/// Each master makes a node of this name and a sequence number. The lowest leads.
const CANDIDATE: &str = "json.info_";

const GET_DATA: i32 = 4;
const GET_CHILDREN: i32 = 8;
const AUTHENTICATE: i32 = 100;
const CLOSE: i32 = -11;
const NO_NODE: i32 = -101;
const NOT_ALLOWED: [i32; 2] = [-102, -115];

/// `zk://[user:password@]host[:port],.../path`. It shows without the password.
pub(super) struct Ensemble {
    servers: Vec<String>,
    path: String,
    credentials: Option<String>,
}

impl Ensemble {
    pub(super) async fn leader(&self) -> Result<MasterInfo, String> {
        let mut failures = Vec::new();
        for server in &self.servers {
            match tokio::time::timeout(PATIENCE, self.ask(server)).await {
                Ok(Ok(Some(leader))) => return Ok(leader),
                Ok(Ok(None)) => {
                    return Err(format!(
                        "no master is registered under {}; is that the masters' --zk path?",
                        self.path
                    ));
                }
                Ok(Err(error)) => failures.push(format!("{server}: {error}")),
                Err(_) => failures.push(format!("{server}: no answer in {PATIENCE:?}")),
            }
        }
        Err(failures.join("; "))
    }

    async fn ask(&self, server: &str) -> io::Result<Option<MasterInfo>> {
        let mut session = Session::open(server).await?;
        let leader = self.read_leader(&mut session).await;
        _ = session.call(CLOSE, &[]).await;
        leader
    }

    async fn read_leader(&self, session: &mut Session) -> io::Result<Option<MasterInfo>> {
        if let Some(credentials) = &self.credentials {
            session.call(AUTHENTICATE, &[vec![0; 4], sized(b"digest"), sized(credentials.as_bytes())].concat()).await?;
        }
        let Some(mut listing) = session.read(GET_CHILDREN, &self.path).await? else { return Ok(None) };
        let mut candidates = Vec::new();
        for _ in 0..listing.try_get_i32()? {
            let name = String::from_utf8_lossy(&take_sized(&mut listing)?).into_owned();
            candidates.extend(
                name.strip_prefix(CANDIDATE).and_then(|number| number.parse::<i64>().ok()).zip(Some(name.clone())),
            );
        }
        candidates.sort();
        for (_, name) in candidates {
            // One that has gone since the listing has handed over to the next.
            if let Some(mut data) =
                session.read(GET_DATA, &format!("{}/{name}", self.path.trim_end_matches('/'))).await?
            {
                let info = Encoding::Json.decode(&take_sized(&mut data)?);
                return info
                    .map(Some)
                    .map_err(|cause| io::Error::other(format!("{name} describes no master: {cause}")));
            }
        }
        Ok(None)
    }
}

struct Session(TcpStream);

impl Session {
    async fn open(server: &str) -> io::Result<Self> {
        let mut session = Self(TcpStream::connect(server).await?);
        session.0.set_nodelay(true)?;
        // Protocol version and last transaction seen; timeout; no session to resume, and no password for it.
        let timeout = (PATIENCE.as_millis() as i32).to_be_bytes();
        session.exchange(&[&[0; 12][..], &timeout, &[0; 8], &sized(&[0; 16])].concat()).await?;
        Ok(session)
    }

    async fn read(&mut self, operation: i32, path: &str) -> io::Result<Option<Bytes>> {
        const NO_WATCH: u8 = 0;
        self.call(operation, &[sized(path.as_bytes()), vec![NO_WATCH]].concat()).await
    }

    /// `None` if there is no such node. One call is out at a time, so its number need only be of the right kind.
    async fn call(&mut self, operation: i32, body: &[u8]) -> io::Result<Option<Bytes>> {
        let number: i32 = if operation == AUTHENTICATE { -4 } else { 1 };
        let mut reply = self.exchange(&[&number.to_be_bytes()[..], &operation.to_be_bytes(), body].concat()).await?;
        let (_number, _transaction) = (reply.try_get_i32()?, reply.try_get_i64()?);
        match reply.try_get_i32()? {
            0 => Ok(Some(reply)),
            NO_NODE => Ok(None),
            code if NOT_ALLOWED.contains(&code) => {
                Err(io::Error::other("access is denied; check user:password@ in the URL"))
            }
            code => Err(io::Error::other(format!("ZooKeeper error {code}"))),
        }
    }

    async fn exchange(&mut self, packet: &[u8]) -> io::Result<Bytes> {
        self.0.write_all(&sized(packet)).await?;
        let length = self.0.read_u32().await.map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                io::Error::other("it closed the connection, as a server with no quorum does")
            }
            _ => error,
        })?;
        if length > MAX_PACKET_BYTES {
            return Err(io::Error::other("it is no ZooKeeper server"));
        }
        let mut reply = vec![0; length as usize];
        self.0.read_exact(&mut reply).await?;
        Ok(reply.into())
    }
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// A length of -1 stands for no data.
fn take_sized(packet: &mut Bytes) -> io::Result<Bytes> {
    let length = usize::try_from(packet.try_get_i32()?).unwrap_or(0);
    if length > packet.len() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(packet.split_to(length)) }
}

impl FromStr for Ensemble {
    type Err = Error;

    /// From after `zk://`.
    fn from_str(text: &str) -> Result<Self, Error> {
        let (credentials, place) =
            text.rsplit_once('@').map_or((None, text), |(who, place)| (Some(who.to_owned()), place));
        let (servers, path) = place.split_once('/').ok_or(Error::ZooKeeper)?;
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

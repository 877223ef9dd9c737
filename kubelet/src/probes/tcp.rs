//! The TCP connection that every network probe and hook uses.

use std::io;

use nix::errno::Errno;
use tokio::io::{AsyncReadExt, Join, Take};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

/// Per connection. A server can send endless interim responses or empty frames, which a limit on the body misses.
const MAX_BYTES_READ: u64 = 256 << 10;

#[derive(Debug, thiserror::Error)]
#[error("dial tcp {address}: {}", as_go_error(cause))]
pub(super) struct DialError {
    address: String,
    cause: io::Error,
}

fn as_go_error(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(code) => format!("connect: {}", Errno::from_raw(code).desc().to_lowercase()),
        None => error.to_string(),
    }
}

/// The connection reports end-of-file after [`MAX_BYTES_READ`].
pub(super) async fn dial(address: &str) -> Result<Join<Take<OwnedReadHalf>, OwnedWriteHalf>, DialError> {
    let stream = TcpStream::connect(address).await.map_err(|cause| DialError { address: address.to_owned(), cause })?;
    _ = stream.set_nodelay(true);
    let (reader, writer) = stream.into_split();
    Ok(tokio::io::join(reader.take(MAX_BYTES_READ), writer))
}

//! SPDY/3.1, as Kubernetes speaks it: named byte streams over one upgraded HTTP connection.
//!
//! Only the client opens streams. Kubernetes has no flow control, so neither has this: a stream that nobody reads holds
//! up the others of its session, and nothing is buffered without bound.
//!
//! | module | its job |
//! |---|---|
//! | `session` | A connection and its streams. |
//! | `frame` | The wire format. |
//! | `headers` | The compressed headers that name a stream. |

mod frame;
mod headers;
mod session;

pub use headers::Headers;
pub use session::{Closed, MAX_STREAMS, Session, Stream, Writer};

/// The value of the `Upgrade` header.
pub const UPGRADE: &str = "SPDY/3.1";
/// The header in which a client offers what it will speak on the streams, and the server names its choice.
pub const PROTOCOL_HEADER: &str = "x-stream-protocol-version";

fn violation(what: impl Into<String>) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, what.into())
}

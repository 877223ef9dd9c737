//! SPDY/3.1, as Kubernetes uses it: named byte streams over one upgraded HTTP connection.
//!
//! Only the client opens streams. Kubernetes's implementation has no flow control, so neither has this one: a stream
//! that nobody reads blocks the other streams of its session. Nothing is buffered without bound.
//!
//! | module | job |
//! |---|---|
//! | `session` | A connection and its streams. |
//! | `frame` | The wire format. |
//! | `headers` | The compressed headers that identify a stream. |

mod frame;
mod headers;
mod session;

pub use headers::Headers;
pub use session::{Closed, MAX_STREAMS, Session, Stream, Writer};

/// The value of the `Upgrade` header.
pub const UPGRADE: &str = "SPDY/3.1";
/// The header in which a client offers the protocols that it can use on the streams, and the server names its choice.
pub const PROTOCOL_HEADER: &str = "x-stream-protocol-version";

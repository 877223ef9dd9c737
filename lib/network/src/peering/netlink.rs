//! A connection to rtnetlink, so that a node needs no `ip` program.

use std::io;
use std::ops::Deref;

use futures::{Stream, TryStreamExt};
use nix::errno::Errno;
use rtnetlink::Handle;
use rtnetlink::packet_route::link::LinkMessage;
use rtnetlink::packet_route::route::RouteProtocol;
use tokio_util::task::AbortOnDropHandle;

/// Marks mesolet's routes and routing rules: `ip route show proto 109`.
pub(super) const PROTOCOL: RouteProtocol = RouteProtocol::Other(109);

pub(super) struct Netlink {
    handle: Handle,
    _connection: AbortOnDropHandle<()>,
}

impl Netlink {
    pub(super) fn connect() -> io::Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection()?;
        Ok(Self { handle, _connection: AbortOnDropHandle::new(tokio::spawn(connection)) })
    }

    pub(super) async fn link_named(&self, name: &str) -> io::Result<Option<LinkMessage>> {
        match list(self.link().get().match_name(name).execute()).await {
            Err(error) if error.raw_os_error() == Some(Errno::ENODEV as i32) => Ok(None),
            links => Ok(links?.pop()),
        }
    }
}

impl Deref for Netlink {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

pub(super) async fn list<T>(replies: impl Stream<Item = Result<T, rtnetlink::Error>>) -> io::Result<Vec<T>> {
    replies.try_collect().await.map_err(io_error)
}

/// For a deletion, which has succeeded if the thing is gone already.
pub(super) fn deleted(result: Result<(), rtnetlink::Error>) -> io::Result<()> {
    let is_gone = |code| matches!(Errno::from_raw(code), Errno::ENOENT | Errno::ESRCH | Errno::ENODEV);
    match result.map_err(io_error) {
        Err(error) if error.raw_os_error().is_some_and(is_gone) => Ok(()),
        result => result,
    }
}

pub(super) fn io_error(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(message) => message.to_io(),
        error => io::Error::other(error),
    }
}

//! A connection to rtnetlink, so that a node needs no `ip` program.

use std::io;
use std::ops::Deref;

use futures::{Stream, TryStreamExt};
use nix::errno::Errno;
use rtnetlink::Handle;
use rtnetlink::packet_route::link::LinkMessage;
use rtnetlink::sys::AsyncSocket;
use tokio_util::task::AbortOnDropHandle;

pub(crate) struct Netlink {
    handle: Handle,
    _connection: AbortOnDropHandle<()>,
}

impl Netlink {
    pub(crate) fn connect() -> io::Result<Self> {
        Self::open(false)
    }

    /// With `NETLINK_GET_STRICT_CHK`, by which the kernel honours the filters in a request for a list.
    pub(crate) fn connect_strict() -> io::Result<Self> {
        Self::open(true)
    }

    fn open(is_strict: bool) -> io::Result<Self> {
        let (mut connection, handle, _) = rtnetlink::new_connection()?;
        if is_strict {
            connection.socket_mut().socket_ref().set_netlink_get_strict_chk(true)?;
        }
        Ok(Self { handle, _connection: AbortOnDropHandle::new(tokio::spawn(connection)) })
    }

    pub(crate) async fn link_named(&self, name: &str) -> io::Result<Option<LinkMessage>> {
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

pub(crate) async fn list<T>(replies: impl Stream<Item = Result<T, rtnetlink::Error>>) -> io::Result<Vec<T>> {
    replies.try_collect().await.map_err(io_error)
}

/// For a deletion, which has succeeded if the thing is gone already.
pub(crate) fn deleted(result: Result<(), rtnetlink::Error>) -> io::Result<()> {
    let is_gone = |code| matches!(Errno::from_raw(code), Errno::ENOENT | Errno::ESRCH | Errno::ENODEV);
    match result.map_err(io_error) {
        Err(error) if error.raw_os_error().is_some_and(is_gone) => Ok(()),
        result => result,
    }
}

pub(crate) fn io_error(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(message) => message.to_io(),
        error => io::Error::other(error),
    }
}

//! Reads nftables through netlink, which needs no program and lists no other table's contents.

use std::io;

use futures::StreamExt;
use netlink_packet_netfilter::nftables::{ChainAttribute, ChainMessage, NfTablesMessage, TableAttribute, TableMessage};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use nftables::types::NfFamily;
use rtnetlink::packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, SocketAddr, TokioSocket};
use tokio_util::task::AbortOnDropHandle;

/// `NFNLGRP_NFTABLES`.
const NOTIFICATIONS: u32 = 7;
const FAMILIES: [(NfFamily, NetfilterProtoFamily); 4] = [
    (NfFamily::IP, NetfilterProtoFamily::IPv4),
    (NfFamily::IP6, NetfilterProtoFamily::IPv6),
    (NfFamily::INet, NetfilterProtoFamily::Inet),
    (NfFamily::Bridge, NetfilterProtoFamily::Bridge),
];

pub(super) async fn tables() -> io::Result<Vec<(NfFamily, String)>> {
    let message = NfTablesMessage::GetTable(TableMessage { attributes: Vec::new() });
    let mut tables = Vec::new();
    for (family, reply) in request(NetfilterProtoFamily::Unspec, message, NLM_F_DUMP).await? {
        let (NfTablesMessage::NewTable(table), Some((family, _))) = (reply, FAMILIES.iter().find(|it| it.1 == family))
        else {
            continue;
        };
        tables.extend(table.attributes.into_iter().filter_map(|attribute| match attribute {
            TableAttribute::Name(name) => Some((*family, name)),
            _ => None,
        }));
    }
    Ok(tables)
}

/// Only for a base chain, since the kernel also counts the rules that jump to a chain.
pub(super) async fn rule_count(family: NfFamily, table: &str, chain: &str) -> io::Result<usize> {
    let (_, family) = FAMILIES.into_iter().find(|it| it.0 == family).ok_or(io::ErrorKind::Unsupported)?;
    let attributes = vec![ChainAttribute::Table(table.to_owned()), ChainAttribute::Name(chain.to_owned())];
    for (_, reply) in request(family, NfTablesMessage::GetChain(ChainMessage { attributes }), 0).await? {
        let NfTablesMessage::NewChain(chain) = reply else { continue };
        for attribute in chain.attributes {
            if let ChainAttribute::Use(count) = attribute {
                return Ok(count as usize);
            }
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

async fn request(
    family: NetfilterProtoFamily,
    message: NfTablesMessage,
    flags: u16,
) -> io::Result<Vec<(NetfilterProtoFamily, NfTablesMessage)>> {
    let (connection, handle, _) = rtnetlink::proto::new_connection::<NetfilterMessage>(NETLINK_NETFILTER)?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let message = NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), message);
    let mut message = NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(message));
    message.header.flags = NLM_F_REQUEST | flags;
    let mut responses = handle.request(message, SocketAddr::new(0, 0)).map_err(io::Error::other)?;
    let mut replies = Vec::new();
    while let Some(response) = responses.next().await {
        match response.payload {
            NetlinkPayload::Error(error) => return Err(error.to_io()),
            NetlinkPayload::InnerMessage(NetfilterMessage {
                header,
                inner: NetfilterMessageInner::NfTables(reply),
                ..
            }) => replies.push((header.family, reply)),
            _ => {}
        }
    }
    Ok(replies)
}

/// A subscription to every change of the machine's nftables.
pub(super) struct Notifications(TokioSocket);

impl Notifications {
    pub(super) fn subscribe() -> io::Result<Self> {
        let mut socket = TokioSocket::new(NETLINK_NETFILTER)?;
        socket.socket_mut().bind_auto()?;
        // Their contents are not read, so the kernel may drop all but the first. It raises this size to its minimum.
        socket.socket_ref().set_rx_buf_sz(1)?;
        socket.socket_ref().add_membership(NOTIFICATIONS)?;
        Ok(Self(socket))
    }

    /// Cancel-safe.
    pub(super) async fn next(&self) {
        // An error says that notifications were dropped.
        _ = self.0.recv_from_full().await;
    }
}

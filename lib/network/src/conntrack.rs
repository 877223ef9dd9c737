//! Deletes tracked connections, so that a pod inherits none from the previous holder of its address.
//!
//! The socket is read directly, because `netlink-proto` queues a whole dump in memory, and the machine may track
//! millions of connections.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_netfilter::conntrack::ConntrackAttribute::{self, CtaTupleOrig, CtaTupleReply};
use netlink_packet_netfilter::conntrack::{ConntrackMessage, IPTuple, ProtoTuple, Tuple};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage, NetlinkPayload, Nla,
};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, TokioSocket};

/// `CTA_ID` and `CTA_ZONE`. With the original tuple, they name one connection.
const IDENTIFYING_ATTRIBUTES: [u16; 2] = [12, 18];

/// A tracked connection. A protocol with no ports has 0 for them.
pub(crate) struct Flow {
    /// The IP protocol's number.
    pub(crate) protocol: u8,
    pub(crate) original: TupleAddresses,
    pub(crate) reply: TupleAddresses,
}

pub(crate) struct TupleAddresses {
    pub(crate) source: SocketAddr,
    pub(crate) destination: SocketAddr,
}

/// Deletes the connections that have one of `addresses` in either tuple.
pub(crate) async fn forget(addresses: &BTreeSet<IpAddr>) -> io::Result<()> {
    if addresses.is_empty() {
        return Ok(());
    }
    let is_involved =
        |tuple: &TupleAddresses| [tuple.source, tuple.destination].iter().any(|end| addresses.contains(&end.ip()));
    delete(|flow| is_involved(&flow.original) || is_involved(&flow.reply)).await
}

pub(crate) async fn delete(is_stale: impl Fn(&Flow) -> bool) -> io::Result<()> {
    let (listing, deleting) = (TokioSocket::new(NETLINK_NETFILTER)?, TokioSocket::new(NETLINK_NETFILTER)?);
    send(&listing, NetfilterProtoFamily::Unspec, NLM_F_DUMP, ConntrackMessage::Get(Vec::new())).await?;
    loop {
        let (connections, is_done) = receive(&listing).await?;
        for mut key in connections {
            // A flow has an original tuple. A request to delete that had none would empty the whole table.
            let Some(flow) = decode(&key).filter(&is_stale) else { continue };
            key.retain(|it| matches!(it, CtaTupleOrig(_)) || IDENTIFYING_ATTRIBUTES.contains(&it.kind()));
            let family =
                if flow.original.source.is_ipv4() { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 };
            send(&deleting, family, NLM_F_ACK, ConntrackMessage::Delete(key)).await?;
            // The connection may have ended since it was listed.
            mesolet_daemon::ignore_not_found(receive(&deleting).await)?;
        }
        if is_done {
            return Ok(());
        }
    }
}

fn decode(connection: &[ConntrackAttribute]) -> Option<Flow> {
    let (mut original, mut reply) = (None, None);
    for attribute in connection {
        match attribute {
            CtaTupleOrig(tuple) => original = decode_tuple(tuple),
            CtaTupleReply(tuple) => reply = decode_tuple(tuple),
            _ => {}
        }
    }
    let ((protocol, original), (_, reply)) = original.zip(reply)?;
    Some(Flow { protocol, original, reply })
}

fn decode_tuple(tuple: &[Tuple]) -> Option<(u8, TupleAddresses)> {
    let (mut protocol, mut from, mut to) = (0, (None, 0), (None, 0));
    for part in tuple {
        match part {
            Tuple::Ip(fields) => fields.iter().for_each(|field| match *field {
                IPTuple::SourceAddress(address) => from.0 = Some(address),
                IPTuple::DestinationAddress(address) => to.0 = Some(address),
                _ => {}
            }),
            Tuple::Proto(fields) => fields.iter().for_each(|field| match *field {
                ProtoTuple::Protocol(number) => protocol = number.into(),
                ProtoTuple::SourcePort(port) => from.1 = port,
                ProtoTuple::DestinationPort(port) => to.1 = port,
                _ => {}
            }),
            _ => {}
        }
    }
    Some((protocol, TupleAddresses { source: (from.0?, from.1).into(), destination: (to.0?, to.1).into() }))
}

async fn send(
    socket: &TokioSocket,
    family: NetfilterProtoFamily,
    flags: u16,
    body: ConntrackMessage,
) -> io::Result<()> {
    let mut message = NetlinkMessage::from(NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), body));
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    socket.send(&bytes).await.map(drop)
}

/// The connections in one datagram, and whether it ends the reply.
async fn receive(socket: &TokioSocket) -> io::Result<(Vec<Vec<ConntrackAttribute>>, bool)> {
    let (bytes, _) = socket.recv_from_full().await?;
    let (mut rest, mut connections) = (&bytes[..], Vec::new());
    while !rest.is_empty() {
        let length = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?.length() as usize;
        let message = NetlinkMessage::<NetfilterMessage>::deserialize(rest);
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        // Otherwise one connection of another program, with an attribute that is new to the parser, would stop all pods.
        let Ok(message) = message else { continue };
        match message.payload {
            NetlinkPayload::InnerMessage(message) => {
                if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(connection)) = message.inner {
                    connections.push(connection);
                }
            }
            NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
            NetlinkPayload::Done(done) if done.code < 0 => return Err(io::Error::from_raw_os_error(-done.code)),
            NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok((connections, true)),
            _ => {}
        }
    }
    Ok((connections, false))
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;
    use crate::test_bridge::{in_namespace, sh};

    async fn tracked() -> usize {
        let (socket, mut count) = (TokioSocket::new(NETLINK_NETFILTER).unwrap(), 0);
        send(&socket, NetfilterProtoFamily::Unspec, NLM_F_DUMP, ConntrackMessage::Get(Vec::new())).await.unwrap();
        loop {
            let (connections, is_done) = receive(&socket).await.unwrap();
            count += connections.len();
            if is_done {
                return count;
            }
        }
    }

    #[test]
    fn as_root_connections_from_to_and_translated_to_an_address_are_deleted_and_no_others() {
        in_namespace(async {
            sh(
                "nft 'table inet t { chain c { type nat hook output priority 0; ip daddr 127.0.0.9 dnat ip to 127.0.0.2; }; }'",
            );
            sh("nft 'table inet t { chain z { type filter hook output priority -300; udp dport 7 ct zone set 7; }; }'");
            let flows = [(2, 3), (3, 2), (3, 9), (3, 4)].map(|(a, b)| (format!("127.0.0.{a}"), format!("127.0.0.{b}")));
            for (from, to) in flows.into_iter().chain([("::1".into(), "::1".into())]) {
                let socket = UdpSocket::bind((from.as_str(), 0)).unwrap();
                (1..=500).for_each(|port| _ = socket.send_to(b"", (to.as_str(), port)).unwrap());
            }
            assert_eq!(tracked().await, 2500);
            for (address, left) in [("127.0.0.8", 2500), ("127.0.0.2", 1000), ("::1", 500)] {
                forget(&[address.parse().unwrap()].into()).await.unwrap();
                assert_eq!(tracked().await, left, "{address}");
            }
            delete(|flow| flow.protocol == 17 && flow.reply.source.port() <= 100).await.unwrap();
            assert_eq!(tracked().await, 400);
        });
    }
}

//! The compact form of Mesos messages that are kept for every agent. A decoded message is far larger than its encoding.

use std::marker::PhantomData;

use mesolet_proto::{Encoding, Message};

/// Used only for its encoding, as a message that holds just a list of resources. Nothing is unreserved.
pub(super) type ResourceList = mesolet_proto::v1::offer::operation::Unreserve;

#[derive(PartialEq)]
pub(super) struct Packed<T>(pub(super) Box<[u8]>, PhantomData<T>);

impl<M: Message> Packed<M> {
    pub(super) fn new(message: &M) -> Self {
        Self(Encoding::Protobuf.encode(message).into(), PhantomData)
    }

    pub(super) fn unpack(&self) -> M {
        let decoded = Encoding::Protobuf.decode(&self.0);
        debug_assert!(decoded.is_ok(), "what was encoded here decodes");
        decoded.unwrap_or_default()
    }
}

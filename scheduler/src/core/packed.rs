//! What is kept of every agent and seldom read. A Mesos message takes far more room decoded than on the wire.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

use mesolet_proto::resources::Resources;
use mesolet_proto::v1::Resource;
use mesolet_proto::v1::offer::operation::Unreserve as List;
use mesolet_proto::{Encoding, Message};

#[derive(PartialEq)]
pub(super) struct Packed<T>(Box<[u8]>, PhantomData<T>);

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

#[derive(PartialEq)]
pub(super) struct PackedResources(Packed<List>);

impl PackedResources {
    pub(super) fn new(resources: &Resources) -> Self {
        Self(Packed::new(&List { resources: resources.to_vec() }))
    }

    pub(super) fn unpack(&self) -> Resources {
        self.0.unpack().resources.into()
    }
}

/// Agents' totals are read for every pod, so they stay decoded. Agents that are alike share one.
#[derive(Default)]
pub(super) struct Totals(BTreeMap<Box<[u8]>, Arc<Resources>>);

impl Totals {
    pub(super) fn share(&mut self, resources: Vec<Resource>) -> Arc<Resources> {
        let list = List { resources };
        self.0.entry(Packed::new(&list).0).or_insert_with(|| Arc::new(Resources::from_iter(&list.resources))).clone()
    }

    pub(super) fn forget_unused(&mut self) {
        self.0.retain(|_, total| Arc::strong_count(total) > 1);
    }
}

//! Compact forms of the Mesos messages that are kept for every agent. A decoded message is far larger than its encoding.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

use mesolet_proto::resources::Resources;
use mesolet_proto::v1::Resource;
use mesolet_proto::{Encoding, Message};

/// Any message that holds only a list of resources would do.
type ResourceList = mesolet_proto::v1::offer::operation::Unreserve;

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
pub(super) struct PackedResources(Packed<ResourceList>);

impl PackedResources {
    pub(super) fn new(resources: &Resources) -> Self {
        Self(Packed::new(&ResourceList { resources: resources.to_vec() }))
    }

    pub(super) fn unpack(&self) -> Resources {
        self.0.unpack().resources.into()
    }
}

/// Agents' totals are read for every pod, so they stay decoded. Agents with equal totals share one copy.
#[derive(Default)]
pub(super) struct SharedTotals(BTreeMap<Box<[u8]>, Arc<Resources>>);

impl SharedTotals {
    pub(super) fn share(&mut self, resources: Vec<Resource>) -> Arc<Resources> {
        let list = ResourceList { resources };
        self.0.entry(Packed::new(&list).0).or_insert_with(|| Arc::new(Resources::from_iter(&list.resources))).clone()
    }

    pub(super) fn free_unused(&mut self) {
        self.0.retain(|_, total| Arc::strong_count(total) > 1);
    }
}

//! Acknowledgements that wait until the API server has stored a pod's end. Until then the agent repeats the terminal
//! status, so the end survives a crash of the scheduler.

use std::collections::BTreeMap;

use mesolet_contract::TaskId;
use mesolet_pod::PodUid;
use mesolet_proto::v1::scheduler::Call;

use super::outbox::Outbox;

/// For each pod the task that has ended, with the acknowledgement of its latest status.
#[derive(Default)]
pub(super) struct WithheldAcks(BTreeMap<PodUid, (TaskId, Option<Call>)>);

impl WithheldAcks {
    /// From now on the task's acknowledgements wait for [`Self::release`].
    pub(super) fn withhold(&mut self, id: &TaskId) {
        self.0.insert(id.uid().clone(), (id.clone(), None));
    }

    pub(super) fn send_or_keep(&mut self, id: &TaskId, ack: Call, out: &mut Outbox) {
        match self.0.get_mut(id.uid()) {
            Some((task, kept)) if task == id => *kept = Some(ack),
            _ => out.call(ack),
        }
    }

    pub(super) fn release(&mut self, uid: &PodUid, out: &mut Outbox) {
        if let Some((_, Some(ack))) = self.0.remove(uid) {
            out.call(ack);
        }
    }
}

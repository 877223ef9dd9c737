//! The operator API's stream of events. Each subscriber gets only what its principal may see.

use mesolet_proto::v1::master::{Event, event};
use mesolet_proto::v1::{FrameworkId, Task};

use super::{Action, HEARTBEAT_INTERVAL, MasterCore};
use crate::auth::Approver;
use crate::driver::{ConnectionId, Time};

pub(super) struct Subscriber {
    approver: Approver,
    pub heartbeat_at: Time,
}

impl MasterCore {
    /// ACLs never refuse a subscription. One beyond the limit ends the oldest.
    pub(crate) fn handle_operator_subscribe(&mut self, connection: ConnectionId, principal: Option<String>) {
        let approver = Approver::new(&self.policy.acls, principal);
        let heartbeat_interval_seconds = Some(HEARTBEAT_INTERVAL.as_secs_f64());
        let subscribed = Some(event::Subscribed { get_state: Some(self.state(&approver)), heartbeat_interval_seconds });
        let event = Event { r#type: Some(event::Type::Subscribed.into()), subscribed, ..Default::default() };
        self.actions.push(Action::ToOperator(connection, Box::new(event)));
        self.subscribers.insert(connection, Subscriber { approver, heartbeat_at: self.now });
        if self.subscribers.len() > self.policy.max_subscribers {
            self.actions.extend(self.subscribers.pop_first().map(|(oldest, _)| Action::Close(oldest)));
        }
    }

    pub(super) fn send_operator_heartbeats(&mut self) {
        for (connection, subscriber) in self.subscribers.iter_mut().filter(|(_, it)| it.heartbeat_at <= self.now) {
            subscriber.heartbeat_at = self.now + HEARTBEAT_INTERVAL;
            let event = Event { r#type: Some(event::Type::Heartbeat.into()), ..Default::default() };
            self.actions.push(Action::ToOperator(*connection, Box::new(event)));
        }
    }

    pub(super) fn send_to_operators(&mut self, kind: event::Type, event: Event) {
        let event = Event { r#type: Some(kind.into()), ..event };
        let copies = self.subscribers.iter().filter_map(|(connection, subscriber)| {
            Some(Action::ToOperator(*connection, Box::new(self.visible_part(event.clone(), &subscriber.approver)?)))
        });
        self.actions.extend(copies.collect::<Vec<_>>());
    }

    fn visible_part(&self, mut event: Event, approver: &Approver) -> Option<Event> {
        let framework_of = |id: &FrameworkId| self.frameworks.get(id);
        let can_view = |task: &Task| Some(approver.can_view_task(task, &framework_of(&task.framework_id)?.info.user));
        let added = event.framework_added.as_mut().map(|it| &mut it.framework);
        let is_visible = if let Some(added) = &event.task_added {
            can_view(&added.task)?
        } else if let Some(updated) = &event.task_updated {
            can_view(framework_of(&updated.framework_id)?.tasks.get(&updated.status.task_id)?)?
        } else if let Some(framework) = added.or(event.framework_updated.as_mut().map(|it| &mut it.framework)) {
            approver.retain_visible(&mut framework.allocated_resources);
            approver.retain_visible(&mut framework.offered_resources);
            approver.can_view_framework(&framework.framework_info.user)
        } else {
            event.framework_removed.as_ref().is_none_or(|it| approver.can_view_framework(&it.framework_info.user))
        };
        // Mesos filters no other list of this event.
        if let Some(added) = &mut event.agent_added {
            approver.retain_visible(&mut added.agent.total_resources);
        }
        is_visible.then_some(event)
    }
}

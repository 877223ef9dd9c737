//! The tasks that hold the ports of LoadBalancer Services. One runs once the node forwards its ports, and ends only
//! when it no longer does. Until then it is starting, and its status says what it waits for.

use mesolet_contract::StatusUpdate;
use mesolet_contract::service::{self, ServicePorts};
use mesolet_network::host_ports::Protocol;
use mesolet_network::load_balancer::{Outcome, Request, Requests};
use mesolet_pod::requests;
use mesolet_proto::v1::{TaskId, TaskState};

use super::task::ServiceTask;
use super::{Task, TaskPhase, TaskTable};

impl TaskTable {
    /// The ports that the node should forward, by the nonce in each task's ID.
    pub(crate) fn load_balancer_requests(&self) -> Requests {
        let request = |(id, task, it): (&TaskId, &Task, &ServiceTask)| {
            let ServicePorts { service, uid, address, ports } = it.ports.clone();
            let ports = ports.iter().map(|port| (protocol(port.protocol), port.number)).collect();
            let request = Request { service, uid, address, ports, is_established: task.has_run };
            Some((service::parse_id(id)?.1, it.stop_reason.is_none().then_some(request)))
        };
        self.service_tasks().filter_map(request).collect()
    }

    fn service_tasks(&self) -> impl Iterator<Item = (&TaskId, &Task, &ServiceTask)> {
        self.tasks.iter().filter_map(|(id, task)| match &task.phase {
            TaskPhase::Service(it) => Some((id, task, it)),
            _ => None,
        })
    }

    pub(super) fn handle_service_launch(&mut self, id: TaskId, ports: ServicePorts) {
        // A new scheduler may not know of every task yet.
        let conflict = self.service_tasks().find_map(|(.., ServiceTask { ports: held, .. })| {
            let port = ports.ports.iter().find(|port| held.uid != ports.uid && held.ports.contains(port))?;
            Some(StatusUpdate::new(
                TaskState::TaskFailed,
                format!("port {port} is held by the Service {}", held.service),
            ))
        });
        if let Some(terminal) = self.rejection_of_any_task().or(conflict) {
            self.end_at_launch(id, terminal);
        } else if !self.knows(&id) {
            self.tasks.insert(id.clone(), Task::new(TaskPhase::Service(ServiceTask { ports, stop_reason: None })));
            self.send(&id, StatusUpdate::new(TaskState::TaskStarting, ""));
        }
    }

    pub(super) fn handle_forwarding(&mut self, nonce: u64, outcome: Outcome) {
        let is_named = |id: &TaskId| service::parse_id(id).is_some_and(|(_, own)| own == nonce);
        let Some((id, task, it)) = self.service_tasks().find(|(id, ..)| is_named(id)) else { return };
        let id = id.clone();
        match (outcome, it.stop_reason.clone()) {
            (Outcome::Forwarded, None) if !task.has_run => {
                self.send(&id, StatusUpdate::new(TaskState::TaskRunning, ""))
            }
            (Outcome::Forwarded, _) | (Outcome::Released, None) => {}
            (_, Some(reason)) => self.end(&id, StatusUpdate::new(TaskState::TaskKilled, reason)),
            // If it failed, the scheduler would launch one after another, and the master keeps few completed tasks.
            (Outcome::Refused(cause), None) if !task.has_run => {
                let waiting = StatusUpdate::new(TaskState::TaskStarting, cause);
                if task.sent.as_ref() != Some(&waiting) {
                    self.send(&id, waiting);
                }
            }
            (Outcome::Refused(cause), None) => self.end(&id, StatusUpdate::new(TaskState::TaskFailed, cause)),
        }
    }
}

fn protocol(protocol: requests::Protocol) -> Protocol {
    match protocol {
        requests::Protocol::Tcp => Protocol::Tcp,
        requests::Protocol::Udp => Protocol::Udp,
        requests::Protocol::Sctp => Protocol::Sctp,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::time::Duration;

    use serde_json::json;

    use super::*;
    use crate::tasks::{Action, Event, Now, Timeouts};

    fn id(nonce: u64) -> TaskId {
        TaskId::new(format!("mesolet-service-1-2-{nonce}-v1"))
    }

    fn launch(nonce: u64, name: &str) -> Event {
        let (service, ports) = (json!({"namespace": "n", "name": name}), json!([{"number": 80, "protocol": "TCP"}]));
        let ports = json!({"service": service, "uid": name, "address": "10.0.0.1", "ports": ports});
        Event::LaunchService(id(nonce), serde_json::from_value(ports).unwrap())
    }

    /// Asserts the statuses that each event sends.
    fn run(steps: Vec<(Event, &str)>) -> TaskTable {
        let timeouts = Timeouts { disconnect: Duration::MAX, idle: None, shutdown: Duration::ZERO };
        let mut table = TaskTable::new(timeouts, 0, Now::default(), None, BTreeMap::new());
        for (event, expected) in steps {
            let sent = table.handle_event(Now::default(), event).into_iter().filter_map(|action| match action {
                Action::Send(status) => Some(format!("{:?} {}", status.state(), status.message())),
                _ => None,
            });
            assert_eq!(String::from_iter(sent).trim(), expected);
        }
        table
    }

    #[test]
    fn a_task_runs_only_with_its_rules_and_ends_only_without_them() {
        let table = run(vec![
            (launch(1, "a"), "TaskStarting"),
            (Event::Forwarding(1, Outcome::Forwarded), "TaskRunning"),
            (Event::Kill(id(1), None), ""),
            (Event::Forwarding(1, Outcome::Forwarded), ""),
            (Event::Forwarding(1, Outcome::Released), "TaskKilled killed on request"),
        ]);
        assert!(table.load_balancer_requests().is_empty());
    }

    #[test]
    fn a_port_is_shared_only_with_a_task_of_the_same_service() {
        run(vec![
            (launch(1, "a"), "TaskStarting"),
            (launch(2, "b"), "TaskFailed port 80/TCP is held by the Service n/a"),
            (launch(3, "a"), "TaskStarting"),
        ]);
    }

    #[test]
    fn a_refusal_ends_only_a_task_that_has_run() {
        let refused = || Event::Forwarding(1, Outcome::Refused("in use".into()));
        run(vec![
            (launch(1, "a"), "TaskStarting"),
            (refused(), "TaskStarting in use"),
            (refused(), ""),
            (Event::Forwarding(1, Outcome::Forwarded), "TaskRunning"),
            (refused(), "TaskFailed in use"),
        ]);
    }
}

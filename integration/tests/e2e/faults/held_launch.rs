//! Keeps a task between `agent-1` and its executor. The launch is delayed, never lost.
//!
//! The local Mesos has a rule for that. For Apache Mesos the firewall drops what the agent sends to its own host, so
//! the event waits in the agent's socket until TCP sends it again.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use mesolet_integration::{http, wait_for};
use serde_json::{Value, json};

use super::invariants::name;
use super::testbed::{AGENTS, Testbed};

const PORT: u16 = 5051;
/// Not the table of the cut links, so that a cut and a hold end independently.
const TABLE: &str = "held_launch";

#[derive(Default)]
pub(super) struct HeldLaunch {
    is_dropping_packets: AtomicBool,
}

impl HeldLaunch {
    /// Creates the pod, and returns when the agent has its task.
    pub(super) fn hold(&self, testbed: &Testbed, pod: &Value) {
        let (host, agent) = (testbed.host(AGENTS[0]), agent_address(testbed));
        let create = || wait_for("the pod to be made", || testbed.api.create("pods", pod));
        if testbed.cluster.real().is_none() {
            let rule = json!({"peer": "executor", "direction": "to", "type": "LAUNCH", "action": "hold", "times": 1});
            http::post_json(&agent, "/faults", &rule).and_then(http::Reply::ok).unwrap();
            create();
            wait_for("the launch to be held", || http::get(&agent, "/faults").unwrap().json()[0]["hits"] == 1);
            return;
        }
        host.drop_packets(TABLE, &format!("ip saddr {} tcp sport {PORT}", host.address));
        self.is_dropping_packets.store(true, Ordering::Relaxed);
        create();
        // The agent lists a task as launched once it has written it to the executor's connection.
        let task_name = format!("{}.default", name(pod));
        wait_for("the launch to be held", || {
            let listed = testbed.machine.call_mesos(&agent, &json!({"type": "GET_TASKS"}));
            let mut launched = listed["get_tasks"]["launched_tasks"].as_array().into_iter().flatten();
            launched.any(|task| task["name"] == task_name && task["state"] == "TASK_STAGING")
        });
    }

    pub(super) fn release(&self, testbed: &Testbed) {
        if testbed.cluster.real().is_none() {
            // A frozen agent gets the request when it is thawed.
            let agent = agent_address(testbed);
            thread::spawn(move || http::request(&agent, "DELETE", "/faults", &[], b""));
        } else if self.is_dropping_packets.swap(false, Ordering::Relaxed) {
            testbed.host(AGENTS[0]).stop_dropping_packets(TABLE);
        }
    }
}

fn agent_address(testbed: &Testbed) -> String {
    format!("{}:{PORT}", testbed.host(AGENTS[0]).address)
}

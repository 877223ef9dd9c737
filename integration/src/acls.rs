//! ACL files for Apache Mesos: the shipped one, and variants of it.

use serde_json::{Map, Value, json};

/// The principal of the tests' own calls and frameworks, on masters and agents.
pub const TESTER: &str = "tester";

/// The ACLs that the tests' own calls need, each with the name of its object.
const TESTER_RULES: [(&str, &str); 28] = [
    ("register_agents", "agents"),
    ("register_frameworks", "roles"),
    ("run_tasks", "users"),
    ("teardown_frameworks", "framework_principals"),
    ("reserve_resources", "roles"),
    ("unreserve_resources", "reserver_principals"),
    ("create_volumes", "roles"),
    ("destroy_volumes", "creator_principals"),
    ("get_quotas", "roles"),
    ("update_quotas", "roles"),
    ("update_weights", "roles"),
    ("get_endpoints", "paths"),
    ("view_frameworks", "users"),
    ("view_executors", "users"),
    ("view_tasks", "users"),
    ("view_containers", "users"),
    ("view_roles", "roles"),
    ("view_flags", "flags"),
    ("access_sandboxes", "users"),
    ("get_maintenance_schedules", "machines"),
    ("get_maintenance_statuses", "machines"),
    ("update_maintenance_schedules", "machines"),
    ("start_maintenances", "machines"),
    ("stop_maintenances", "machines"),
    ("drain_agents", "agents"),
    ("deactivate_agents", "agents"),
    ("reactivate_agents", "agents"),
    ("mark_agents_gone", "agents"),
];

/// The text of a file for `--acls`.
#[derive(Clone, Debug)]
pub struct Acls(String);

impl Acls {
    /// `deploy/mesos-acls.json`, byte for byte. It gives [`TESTER`] no rights.
    pub fn shipped() -> Self {
        Self(include_str!("../../deploy/mesos-acls.json").to_owned())
    }

    /// The ACLs in the file, such as `view_roles`.
    pub fn names(&self) -> Vec<String> {
        self.parse().into_iter().filter(|(_, rules)| rules.is_array()).map(|(name, _)| name).collect()
    }

    #[track_caller]
    pub fn without(self, name: &str) -> Self {
        let mut acls = self.parse();
        assert!(acls.remove(name).is_some(), "the ACLs have no {name}");
        Self(Value::Object(acls).to_string())
    }

    /// Appends rules for [`TESTER`], as an operator would for another user. No other principal's rights change.
    pub fn with_tester(self) -> Self {
        let mut acls = self.parse();
        for (name, object) in TESTER_RULES {
            let rule = json!({"principals": {"values": [TESTER]}, object: {"type": "ANY"}});
            acls.entry(name).or_insert(json!([])).as_array_mut().unwrap().push(rule);
        }
        Self(Value::Object(acls).to_string())
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    fn parse(&self) -> Map<String, Value> {
        serde_json::from_str(&self.0).unwrap()
    }
}

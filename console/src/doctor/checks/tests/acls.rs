//! The shipped ACLs, and each variant of them that lacks one.

use mesolet_proto::acl::Acl;
use serde_json::{Map, Value};

use super::*;

fn shipped() -> Map<String, Value> {
    serde_json::from_str(include_str!("../../../../../deploy/mesos-acls.json")).unwrap()
}

/// As `GET_FLAGS` shows them.
fn shown(fields: &Map<String, Value>) -> String {
    let mut text = String::new();
    for (name, value) in fields {
        for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            text += &match value {
                Value::Object(fields) => format!("{name} {{\n{}}}\n", shown(fields)),
                Value::String(kind) if name == "type" => format!("type: {kind}\n"),
                other => format!("{name}: {other}\n"),
            };
        }
    }
    text
}

fn under(acls: &Map<String, Value>) -> ClusterFixture {
    let mut fixture = ClusterFixture::healthy();
    fixture.options.role = "mesolet".into();
    let reader = Auth::Basic { principal: "mesolet-reader".into(), secret: "s".into() };
    fixture.options.mesos.client.as_mut().unwrap().agent_auth = Some(reader);
    fixture.agent_flags("authenticate_http_readwrite=true authenticate_http_executors=true");
    fixture.master().flags.as_mut().unwrap().insert("acls".into(), shown(acls));
    fixture.agent().flags.as_mut().unwrap().insert("acls".into(), shown(acls));
    fixture
}

fn without(name: &str) -> ClusterFixture {
    let mut acls = shipped();
    acls.remove(name);
    under(&acls)
}

fn forbidden(acl: Acl) -> CollectError {
    client::Error::Forbidden { peer: "m".into(), acl }.into()
}

#[track_caller]
fn assert_finds(fixture: &ClusterFixture, status: Severity, text: &str) {
    let found = faults(fixture.report());
    assert!(found.iter().any(|it| it.status == status && format!("{it:?}").contains(text)), "{text}: {found:#?}");
}

#[test]
fn each_acl_that_is_taken_out_of_the_shipped_file_is_named_and_no_other() {
    assert_eq!(faults(under(&shipped()).report()), []);
    let names = Vec::from_iter(shipped().into_iter().map(|(name, _)| name).filter(|name| name != "permissive"));
    for name in &names {
        let found = format!("{:?}", faults(without(name).report()));
        let named = Vec::from_iter(names.iter().filter(|other| found.contains(&format!(" {other}"))));
        assert_eq!(named, [name], "{found}");
    }
}

#[test]
fn a_fix_names_the_role_and_no_flag_that_is_already_on() {
    let mut fixture = under(&shipped());
    fixture.options.role = "prod".into();
    assert_finds(&fixture, Failure, "allow register_frameworks for the principal mesolet and the role prod");
    assert!(!format!("{:?}", faults(without("access_sandboxes").report())).contains("--authenticate"));
}

#[test]
fn credentials_that_an_agent_refuses_are_a_warning() {
    let mut fixture = under(&shipped());
    fixture.agent().flags = Err(client::Error::AgentCredentials { peer: "a".into() }.into());
    assert_finds(&fixture, Warning, "it refuses the credentials");
}

#[test]
fn the_default_role_needs_no_acl_for_volumes() {
    let mut fixture = without("create_volumes");
    fixture.options.role = "*".into();
    assert_eq!(faults(fixture.report()), []);
}

#[test]
fn an_operator_call_is_anonymous_unless_the_read_write_realm_authenticates() {
    let mut fixture = under(&shipped());
    fixture.master_flags("authenticate_http_readonly=true authenticate_http_readwrite=false");
    fixture.master().authenticates_operators = Some(false);
    assert_finds(&fixture, Failure, "--authenticate_http_readwrite");
    assert!(!format!("{:?}", faults(fixture.report())).contains("register_frameworks"));
}

#[test]
fn hidden_reservations_are_not_taken_for_missing_ones() {
    let mut fixture = without("view_roles");
    fixture.master().agents.iter_mut().for_each(|agent| agent.total = Default::default());
    let report = fixture.report();
    let role = Vec::from_iter(report.findings.iter().filter(|it| it.check == "role").map(|it| it.status));
    assert_eq!(role, [Unknown]);
}

#[test]
fn ports_that_the_master_may_hide_are_not_called_clear() {
    let mut fixture = under(&shipped());
    fixture.agent().declared = None;
    assert_finds(&fixture, Unknown, "node-ports");
}

#[test]
fn an_agent_that_cannot_read_sandboxes_or_authenticate_executors_gets_no_certificate() {
    let mut fixture = without("access_sandboxes");
    assert_finds(&fixture, Warning, "access_sandboxes");
    fixture.agent_flags("authenticate_http_executors=false");
    assert_finds(&fixture, Failure, "no certificate");
}

#[test]
fn a_tokens_rights_are_unknown_until_its_principal_is_named() {
    let mut fixture = under(&shipped());
    let token = |principal: Option<&str>| Auth::TokenFile { path: "t".into(), principal: principal.map(Into::into) };
    fixture.options.mesos.client.as_mut().unwrap().auth = Some(token(None));
    assert_finds(&fixture, Unknown, "name the token's principal");
    assert_finds(&fixture, Warning, "reservation");
    fixture.options.mesos.client.as_mut().unwrap().auth = Some(token(Some("mesolet")));
    assert_eq!(faults(fixture.report()), []);
}

#[test]
fn with_an_authorizer_module_only_answers_count() {
    let mut fixture = without("view_tasks");
    fixture.master_flags("authorizers=a_module");
    fixture.master().acl_answers = [(Acl::ViewRoles, true), (Acl::ViewExecutors, false)].into();
    let report = fixture.report();
    let of_master = report.findings.iter().filter(|it| it.check == "acls" && it.agents.is_empty());
    let [refused, open] = Vec::from_iter(of_master).try_into().unwrap();
    assert!(refused.status == Failure && refused.message.contains("view_executors"), "{refused:?}");
    assert!(open.status == Unknown && open.message.contains("view_tasks") && !open.message.contains("view_roles"));
}

#[test]
fn a_probe_names_what_it_was_refused() {
    let mut fixture = ClusterFixture::healthy();
    (fixture.master().flags, fixture.agent().flags) = (Err(forbidden(Acl::ViewFlags)), Err(forbidden(Acl::ViewFlags)));
    assert_finds(&fixture, Warning, "its own ACLs refuse view_flags");
    fixture.observed.probe = Some(Err(CollectError::Dismissed { message: "Not authorized to register".into() }));
    assert_finds(&fixture, Failure, "refuses register_frameworks");
    fixture.probed(Some(ProbeTask::Unauthorized { by_agent: true }));
    assert_finds(&fixture, Failure, "its own ACLs refuse run_tasks");
    fixture.probed(Some(ProbeTask::Ran(Err(forbidden(Acl::AccessSandboxes)))));
    assert_finds(&fixture, Warning, "access_sandboxes");
}

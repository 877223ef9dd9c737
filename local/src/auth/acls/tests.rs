use serde_json::{Value, json};

use super::{Acls, Permission};

fn parse(json: &Value) -> Result<Acls, String> {
    Acls::from_flag(Some(&json.to_string())).map_err(|error| error.to_string())
}

#[test]
fn the_first_rule_that_matches_decides_and_permissive_decides_the_rest() {
    let rules = json!([
        {"principals": {"values": ["a"]}, "users": {"values": ["guest"]}},
        {"principals": {"values": ["a"]}, "users": {"type": "NONE"}},
        {"principals": {"type": "NONE"}, "users": {"values": ["root"]}},
        {"principals": {"type": "ANY"}, "users": {"values": ["root", "nobody"]}},
    ]);
    for permissive in [true, false] {
        let acls = parse(&json!({"permissive": permissive, "run_tasks": rules})).unwrap();
        for (principal, user, allowed) in [
            (Some("a"), Some("guest"), true),
            (Some("a"), Some("nobody"), false),
            (Some("b"), Some("root"), false),
            (None, Some("nobody"), true),
            (None, Some("guest"), permissive),
            (Some("b"), None, permissive),
        ] {
            assert_eq!(acls.allow(Permission::RunTasks, principal, user), allowed, "{principal:?} {user:?}");
        }
    }
}

#[test]
fn a_percent_sign_stands_for_the_roles_below_and_for_nothing_else() {
    let rule = json!({"principals": {"type": "ANY"}, "roles": {"values": "a/%"}, "users": {"values": "a/%"}});
    let acls = parse(&json!({"permissive": false, "view_roles": rule, "view_tasks": rule})).unwrap();
    let allowed = ["a", "a/b", "a/b/c", "ab"].map(|role| acls.allow(Permission::ViewRoles, None, Some(role)));
    assert_eq!(allowed, [false, true, true, false]);
    assert!(!acls.allow(Permission::ViewTasks, None, Some("a/b")));
}

#[test]
fn a_rule_that_mesos_refuses_is_named() {
    let (any, named) = (json!({"type": "ANY"}), json!({"values": ["x"]}));
    for (json, path) in [
        (json!({"permissive": "no"}), "permissive"),
        (json!({"view_roles": [{"principals": any, "users": any}]}), "view_roles[0].roles"),
        (json!({"view_roles": ["x"]}), "view_roles[0].principals"),
        (json!({"prune_images": [{"principals": any, "images": named}]}), "prune_images[0].images"),
        (json!({"get_endpoints": [{"principals": any, "paths": named}]}), "get_endpoints[0].paths"),
    ] {
        let error = parse(&json).unwrap_err();
        assert!(error.starts_with(&format!("--acls: {path}: ")), "{error}");
    }
}

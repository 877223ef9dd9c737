//! The pod table against a model of the loop around it: scenarios here, and seeded random ones in `random`.

mod model;
mod random;

use self::model::{Model, Task};
use crate::Stage;
use crate::pod_error::Reason;

#[test]
fn an_orphan_is_removed_only_once_every_source_is_ready() {
    let mut model = Model::with_orphans(&["a1"]);
    model.upsert("b1");
    assert_eq!(model.task("a1"), None);
    model.sources_ready();
    assert!(model.task("a1") == Some(Task::Removal) && !model.table.orphans_are_removed());
    model.finish("a1");
    assert!(model.table.orphans_are_removed());
}

#[test]
fn an_orphan_is_removed_at_once_if_a_new_pod_takes_its_name() {
    let mut model = Model::with_orphans(&["a1"]);
    model.upsert("a2");
    assert_eq!((model.task("a1"), model.admission("a2")), (Some(Task::Removal), None));
    model.finish("a1");
    assert_eq!(model.admission("a2"), Some(Ok(())));
}

#[test]
fn an_adopted_pod_is_admitted_even_on_a_full_node() {
    let mut model = Model::with_orphans(&["c1"]);
    for uid in ["a1", "b1", "c1"] {
        model.upsert(uid);
    }
    assert_eq!(model.admission("c1"), Some(Ok(())));
}

#[test]
fn a_pod_that_does_not_fit_is_rejected_unless_a_stopping_pod_will_make_room() {
    let mut model = Model::ready();
    for uid in ["a1", "b1", "c1"] {
        model.upsert(uid);
    }
    assert_eq!(model.admission("c1"), Some(Err(Reason::OutOf)));
    model.remove("a1", 30);
    model.upsert("d1");
    assert_eq!(model.admission("d1"), None);
    model.report("a1", Stage::Released);
    assert_eq!(model.admission("d1"), Some(Ok(())));
}

#[test]
fn a_pod_waits_for_the_stopping_pod_with_its_name() {
    let mut model = Model::ready();
    model.upsert("a1");
    model.remove("a1", 30);
    model.upsert("a2");
    assert_eq!(model.admission("a2"), None);
    model.finish("a1");
    assert_eq!(model.admission("a2"), Some(Ok(())));
}

#[test]
fn a_pod_that_ends_while_it_waits_for_admission_takes_no_resources() {
    let mut model = Model::ready();
    model.upsert("a1");
    model.upsert("b1");
    model.remove("a1", 30);
    model.upsert("c1");
    model.report("c1", Stage::Released);
    model.finish("a1");
    model.upsert("d1");
    assert_eq!(model.admission("d1"), Some(Ok(())));
}

#[test]
fn a_uid_that_returns_during_its_removal_gets_a_new_worker_afterwards() {
    let mut model = Model::ready();
    model.upsert("a1");
    model.remove("a1", 30);
    model.upsert("a1");
    model.finish("a1");
    assert_eq!((model.admission("a1"), model.grace("a1")), (Some(Ok(())), None));
}

#[test]
fn a_uid_that_returns_and_is_removed_again_still_gets_a_worker_to_report_its_end() {
    let mut model = Model::ready();
    model.upsert("a1");
    model.remove("a1", 30);
    model.upsert("a1");
    model.remove("a1", 7);
    model.finish("a1");
    assert_eq!((model.task("a1"), model.admission("a1"), model.grace("a1")), (Some(Task::Worker), None, Some(7)));
}

#[test]
fn a_deleted_pod_does_not_come_back_while_its_api_server_still_lists_it() {
    let mut model = Model::ready();
    model.mark_deleted("A1");
    model.finish("A1");
    model.upsert("A1");
    assert_eq!(model.task("A1"), None);
}

#[test]
fn an_early_sandbox_goes_to_the_worker_or_is_removed_if_the_pod_is_never_bound() {
    let mut model = Model::ready();
    for uid in ["A1", "B1"] {
        model.upsert_unbound(uid);
        assert_eq!(model.task(uid), Some(Task::EarlySandbox));
    }
    model.upsert("A1");
    model.remove("B1", 30);
    assert_eq!([model.task("A1"), model.task("B1")], [Some(Task::Worker), Some(Task::Removal)]);
}

#[test]
fn no_sandbox_starts_early_for_a_pod_that_would_be_rejected() {
    let mut model = Model::ready();
    model.upsert("a1");
    model.upsert("b1");
    model.upsert_unbound("C1");
    assert_eq!(model.task("C1"), None);
}

#[test]
fn a_shutdown_caps_every_grace_period_and_accepts_no_new_pod() {
    let mut model = Model::ready();
    model.upsert("a1");
    model.upsert("b1");
    model.remove("b1", 2);
    model.shut_down(5);
    model.upsert("c1");
    assert_eq!([model.grace("a1"), model.grace("b1"), model.grace("c1")], [Some(5), Some(2), None]);
    model.finish("a1");
    assert!(!model.table.is_shut_down());
    model.finish("b1");
    assert!(model.table.is_shut_down());
}

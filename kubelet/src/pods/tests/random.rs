//! Random sequences of updates, reports, listings and task exits. The model checks every action on the way.

use std::collections::BTreeSet;

use mesolet_podsource::Source;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

use super::model::{Model, Task, source};
use crate::Stage;

const UIDS: &[&str] = &["a1", "a2", "b1", "c1", "D1", "D2", "E1"];

#[derive(Clone, Debug)]
enum Event {
    Upsert(&'static str),
    UpsertUnbound(&'static str),
    MarkDeleted(&'static str),
    Remove(&'static str, u64),
    PodReport(&'static str, Stage),
    Finish(&'static str),
    List(Vec<&'static str>),
    SourcesReady,
    ShutDown(u64),
}

fn event() -> impl Strategy<Value = Event> {
    let (uid, api_uid) = (|| select(UIDS), || select(&UIDS[4..]));
    let stage = select(&[Stage::Running, Stage::Stopping, Stage::Released][..]);
    prop_oneof![
        60 => uid().prop_map(Event::Upsert),
        20 => api_uid().prop_map(Event::UpsertUnbound),
        6 => api_uid().prop_map(Event::MarkDeleted),
        30 => (uid(), 0..60_u64).prop_map(|(uid, grace)| Event::Remove(uid, grace)),
        30 => (uid(), stage).prop_map(|(uid, stage)| Event::PodReport(uid, stage)),
        60 => uid().prop_map(Event::Finish),
        10 => subsequence(UIDS, 0..3).prop_map(Event::List),
        10 => Just(Event::SourcesReady),
        1 => (0..60_u64).prop_map(Event::ShutDown),
    ]
}

/// What the sources have said.
#[derive(Default)]
struct Sources {
    wanted: BTreeSet<&'static str>,
    /// An API server never brings back a pod that it has deleted.
    deleted: BTreeSet<&'static str>,
    is_shutting_down: bool,
}

fn can_finish(model: &Model, uid: &str) -> bool {
    model.task(uid) == Some(Task::Removal) || model.grace(uid).is_some()
}

fn apply(model: &mut Model, sources: &mut Sources, event: Event) {
    match event {
        Event::Upsert(uid) if !sources.deleted.contains(uid) => {
            sources.wanted.insert(uid);
            model.upsert(uid);
        }
        Event::UpsertUnbound(uid) if !sources.deleted.contains(uid) => model.upsert_unbound(uid),
        Event::MarkDeleted(uid) => {
            sources.wanted.remove(uid);
            sources.deleted.insert(uid);
            model.mark_deleted(uid);
        }
        Event::Remove(uid, grace) => {
            sources.wanted.remove(uid);
            sources.deleted.extend((source(uid) == Source::ApiServer).then_some(uid));
            model.remove(uid, grace);
        }
        Event::PodReport(uid, stage) if model.task(uid) == Some(Task::Worker) => model.report(uid, stage),
        Event::Finish(uid) if can_finish(model, uid) => model.finish(uid),
        Event::List(uids) => model.list(&uids),
        Event::SourcesReady => model.sources_ready(),
        Event::ShutDown(grace) => {
            sources.is_shutting_down = true;
            model.shut_down(grace);
        }
        Event::Upsert(_) | Event::UpsertUnbound(_) | Event::PodReport(..) | Event::Finish(_) => {}
    }
}

/// Lets every pod that is stopping or being removed get to its end.
fn settle(model: &mut Model) {
    while let Some(uid) = UIDS.iter().find(|uid| can_finish(model, uid)) {
        model.finish(uid);
    }
    while let Some((uid, _)) = model.workers.iter().find(|(_, worker)| worker.stage == Stage::Stopping) {
        model.report(&uid.clone(), Stage::Released);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: std::env::var("PROPTEST_CASES").map_or(300, |cases| cases.parse().unwrap()),
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn exactly_the_wanted_pods_end_up_with_a_worker(
        orphans in subsequence(UIDS, 0..4),
        events in prop::collection::vec(event(), 0..80),
    ) {
        let (mut model, mut sources) = (Model::with_orphans(&orphans), Sources::default());
        for event in events {
            apply(&mut model, &mut sources, event);
            prop_assert!(!model.table.is_shut_down() || model.tasks.is_empty(), "shut down with a task left");
        }
        model.sources_ready();
        settle(&mut model);
        prop_assert!(model.table.orphans_are_removed());
        if !sources.is_shutting_down {
            prop_assert_eq!(BTreeSet::from_iter(model.workers.keys().map(String::as_str)), sources.wanted);
            for (uid, worker) in &model.workers {
                prop_assert!(worker.admission.is_some() || worker.stage == Stage::Released, "{} still waits", uid);
            }
        }

        model.shut_down(0);
        settle(&mut model);
        prop_assert!(model.table.is_shut_down() && model.tasks.is_empty());
    }
}

//! Reviving, merging, declining and suppressing offers.

use super::*;

#[test]
fn offers_are_revived_once_merged_shared_among_pods_and_then_suppressed() {
    let mut fixture = Fixture::new();
    ["one", "two", "three"].into_iter().for_each(|name| fixture.add(name, "600m"));
    assert_eq!(fixture.take_calls(), ["REVIVE"]);
    fixture.offer(&[("a", 1.0), ("a", 0.9)]);
    assert_eq!(fixture.take_calls(), ["ACCEPT a one,two,three", "SUPPRESS"]);
    assert!(fixture.launched.iter().all(|task| task.executor == fixture.launched[0].executor));
}

#[test]
fn the_gap_between_revives_doubles_while_pods_keep_coming_and_resets_after_a_pause() {
    let (mut fixture, mut revived_at) = (Fixture::new(), Vec::new());
    for millis in (0..2000).chain(4000..4100).step_by(10) {
        fixture.now += Duration::from_millis(if millis == 4000 { 2010 } else { 10 });
        fixture.add(&format!("p{millis}"), "1");
        revived_at.extend(fixture.take_calls().contains(&"REVIVE".to_owned()).then_some(millis));
    }
    assert_eq!(revived_at, [0, 50, 150, 350, 750, 1250, 1750, 4000, 4050]);
}

#[test]
fn a_pod_that_fits_nowhere_has_offers_declined_for_long_and_blocks_no_other() {
    let mut fixture = Fixture::new();
    fixture.add("huge", "64");
    fixture.offer(&[("a", 2.1), ("b", 2.1)]);
    fixture.wait(100);
    assert_eq!(fixture.take_calls(), ["REVIVE", "DECLINE 120"]);
    assert_eq!(fixture.reason("huge"), "needs 64 cpus; the largest agent has 2.1");
    fixture.add("small", "1");
    fixture.offer(&[("a", 2.1)]);
    assert_eq!(fixture.take_calls(), ["REVIVE", "ACCEPT a small"]);
}

#[test]
fn the_absence_of_offers_is_the_reason_only_after_a_while() {
    let mut fixture = Fixture::new();
    fixture.add("web", "1");
    fixture.wait(1);
    assert_eq!(fixture.reason("web"), "");
    fixture.wait(2);
    assert!(fixture.reason("web").starts_with("no offers are coming"), "{}", fixture.reason("web"));
}

#[test]
fn offers_that_are_too_small_replace_their_absence_as_the_reason() {
    let mut fixture = Fixture::new();
    fixture.add("web", "1");
    fixture.wait(3);
    fixture.offer(&[("a", 0.5), ("b", 0.7)]);
    fixture.wait(1);
    assert_eq!(fixture.reason("web"), "needs 1 cpus; the most on offer is 0.7");
}

#[test]
fn a_rescinded_offer_is_not_answered() {
    let mut fixture = Fixture::new();
    fixture.add("web", "1");
    let offer = fixture.offer_of("a", 2.1);
    fixture.core.handle_event(fixture.now, events::offers(vec![offer.clone()]));
    fixture.handle_event(Event {
        rescind: Some(event::Rescind { offer_id: offer.id }),
        ..events::of(event::Type::Rescind)
    });
    assert_eq!(fixture.take_calls(), ["REVIVE"]);
}

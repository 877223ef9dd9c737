//! Both formats of a duration: Go's, in flags, and Mesos's.

#![no_main]

use std::time::Duration;

use mesolet_daemon::duration as go;
use mesolet_fuzz::with_heap_limit;
use mesolet_proto::duration as mesos;

const LONGEST: Duration = Duration::from_nanos(i64::MAX as u64);
const SAME_UNITS: [(&str, &str); 6] =
    [("hrs", "h"), ("mins", "m"), ("secs", "s"), ("ms", "ms"), ("us", "us"), ("ns", "ns")];

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (as_go, as_mesos) = with_heap_limit(1024 + 4 * text.len(), || (go::parse(text).ok(), mesos::parse(text).ok()));
    for duration in as_go.into_iter().chain(as_mesos) {
        assert!(duration <= LONGEST);
        assert_eq!(go::parse(&go::format(duration)), Ok(duration));
        assert_eq!(mesos::parse(&mesos::format(duration)), Ok(duration));
    }
    if let Some(duration) = as_go.filter(|_| !text.starts_with('+') && text != "0") {
        assert_eq!(go::parse(&text.repeat(2)).ok(), Some(2 * duration).filter(|twice| *twice <= LONGEST));
    }

    // Each parser is the other's oracle. Mesos's works in floating point, and saturates where Go's refuses.
    let in_go_units = SAME_UNITS.iter().find_map(|(unit, same)| Some(format!("{}{same}", text.strip_suffix(unit)?)));
    if let (Some(duration), Some(in_go_units)) = (as_mesos, in_go_units) {
        let exact = match go::parse(&in_go_units) {
            Err(go::ParseError::TooLong(_)) => LONGEST,
            read => read.unwrap(),
        };
        assert!(exact.abs_diff(duration).as_nanos() <= 1 + (exact.as_nanos() >> 50), "{exact:?} or {duration:?}");
    }
});

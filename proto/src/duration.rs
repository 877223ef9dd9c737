//! Durations as Mesos spells them in flags and in an executor's environment: `15mins`, `5secs`, `1.5hrs`.

use std::time::Duration;

use crate::v1::DurationInfo;

const SECOND: u64 = 1_000_000_000;
const UNITS: [(&str, u64); 8] = [
    ("weeks", 7 * 86_400 * SECOND),
    ("days", 86_400 * SECOND),
    ("hrs", 3600 * SECOND),
    ("mins", 60 * SECOND),
    ("secs", SECOND),
    ("ms", 1_000_000),
    ("us", 1000),
    ("ns", 1),
];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not a Mesos duration; write a number and one of ns, us, ms, secs, mins, hrs, days, weeks, such as 15mins"
)]
pub struct ParseError(String);

/// Saturates at Mesos's longest duration, 292 years.
pub fn parse(text: &str) -> Result<Duration, ParseError> {
    let read = || {
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let &(_, scale) = UNITS.iter().find(|(name, _)| *name == unit)?;
        let nanoseconds = match number.parse::<u64>() {
            Ok(whole) => whole.saturating_mul(scale),
            Err(_) => (number.parse::<f64>().ok()? * scale as f64).round() as u64,
        };
        Some(Duration::from_nanos(nanoseconds.min(i64::MAX.unsigned_abs())))
    };
    read().ok_or_else(|| ParseError(text.to_owned()))
}

/// In the largest unit that gives a whole number.
pub fn format(duration: Duration) -> String {
    let nanoseconds = DurationInfo::from(duration).nanoseconds.unsigned_abs();
    let whole = UNITS.into_iter().find(|&(_, scale)| nanoseconds >= scale && nanoseconds.is_multiple_of(scale));
    let (unit, scale) = whole.unwrap_or(("ns", 1));
    format!("{}{unit}", nanoseconds / scale)
}

impl From<Duration> for DurationInfo {
    fn from(duration: Duration) -> Self {
        Self { nanoseconds: duration.as_nanos().try_into().unwrap_or(i64::MAX) }
    }
}

impl DurationInfo {
    /// A negative duration is zero.
    pub fn to_duration(self) -> Duration {
        Duration::from_nanos(self.nanoseconds.try_into().unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mesos_spellings_are_read_and_written() {
        for (text, millis) in [("15mins", 900_000), ("5secs", 5000), ("250ms", 250), ("90secs", 90_000), ("0ns", 0)] {
            assert_eq!(parse(text), Ok(Duration::from_millis(millis)));
            assert_eq!(format(Duration::from_millis(millis)), text);
        }
        assert_eq!(parse("1.5hrs"), Ok(Duration::from_secs(5400)));
        assert_eq!(parse("99999999999999999999999weeks"), Ok(Duration::from_nanos(i64::MAX as u64)));
    }

    #[test]
    fn other_spellings_are_refused() {
        for text in ["", "15", "15m", "mins", "-1secs", "1.2.3secs", "1 secs"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}

//! Durations in Go's syntax, which every Kubernetes flag uses: `20m`, `1h30m`, `1.5s`, `500ms`, `0`.

use std::time::Duration;

const SECOND: u128 = 1_000_000_000;
const UNITS: [(&str, u128); 8] = [
    ("h", 3600 * SECOND),
    ("m", 60 * SECOND),
    ("s", SECOND),
    ("ms", 1_000_000),
    ("us", 1000),
    ("ns", 1),
    ("\u{b5}s", 1000),
    ("\u{3bc}s", 1000),
];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("{0:?} is not a duration; write numbers with the units h, m, s, ms, us or ns, such as 20m, 1h30m or 500ms")]
    Malformed(String),
    #[error("{0:?} is too long a duration; the limit is 292 years")]
    TooLong(String),
    #[error("it must be more than zero")]
    Zero,
}

/// Like [`parse`], but refuses zero, which would make a periodic loop spin.
pub fn parse_period(text: &str) -> Result<Duration, ParseError> {
    Some(parse(text)?).filter(|period| !period.is_zero()).ok_or(ParseError::Zero)
}

/// Go's limit of 292 years keeps `Instant + duration` from overflowing.
pub fn parse(text: &str) -> Result<Duration, ParseError> {
    let malformed = || ParseError::Malformed(text.to_owned());
    let too_long = || ParseError::TooLong(text.to_owned());
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    let mut total: u128 = 0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c)).ok_or_else(malformed)?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let &(_, scale) = UNITS.iter().find(|(name, _)| *name == unit).ok_or_else(malformed)?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || whole.len() + fraction.len() == 0 {
            return Err(malformed());
        }
        let whole: u64 = if whole.is_empty() { 0 } else { whole.parse().map_err(|_| too_long())? };
        let fraction = fraction.bytes().rev().fold(0, |sum, digit| (sum + u128::from(digit - b'0') * scale) / 10);
        total += u128::from(whole) * scale + fraction;
        let nanoseconds = i64::try_from(total).map_err(|_| too_long())?;
        if tail.is_empty() {
            return Ok(Duration::from_nanos(nanoseconds.unsigned_abs()));
        }
        rest = tail;
    }
}

/// The shortest text in whole units, which [`parse`] reads back exactly.
pub fn format(duration: Duration) -> String {
    let mut rest = duration.as_nanos();
    let mut text = String::new();
    for (name, scale) in UNITS {
        if rest >= scale {
            text += &format!("{}{name}", rest / scale);
            rest %= scale;
        }
    }
    if text.is_empty() { "0s".to_owned() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn go_durations_are_read_and_written_back() {
        for (text, millis, written) in [
            ("0", 0, "0s"),
            ("20m", 1_200_000, "20m"),
            ("1h30m", 5_400_000, "1h30m"),
            ("1.5h", 5_400_000, "1h30m"),
            (".25s", 250, "250ms"),
            ("1m0.5s", 60_500, "1m500ms"),
            ("2000\u{b5}s", 2, "2ms"),
        ] {
            let duration = Duration::from_millis(millis);
            assert_eq!(parse(text), Ok(duration), "{text}");
            assert_eq!(format(duration), written);
            assert_eq!(parse(written), Ok(duration));
        }
    }

    #[test]
    fn a_malformed_or_overlong_duration_is_refused() {
        for text in ["", "5", "s", ".s", "-1s", "1d", "1 s", "1.2.3s", "1h30", "15mins"] {
            assert_eq!(parse(text), Err(ParseError::Malformed(text.to_owned())));
        }
        for text in ["2562048h", "99999999999999999999999s"] {
            assert_eq!(parse(text), Err(ParseError::TooLong(text.to_owned())));
        }
    }
}

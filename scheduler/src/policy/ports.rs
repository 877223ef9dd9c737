//! Sets of ports, as flags write them.

use std::ops::RangeInclusive;
use std::str::FromStr;

/// Written as `80,443,8000-8999`, `all` or `none`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortSet(Vec<RangeInclusive<u16>>);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a port or a range of ports; write them like 80,443,8000-8999, or say all or none")]
pub struct InvalidPorts(String);

impl PortSet {
    pub fn all() -> Self {
        Self(vec![1..=u16::MAX])
    }

    pub(crate) fn contains(&self, port: u16) -> bool {
        self.0.iter().any(|range| range.contains(&port))
    }
}

impl FromStr for PortSet {
    type Err = InvalidPorts;

    fn from_str(text: &str) -> Result<Self, InvalidPorts> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.trim().parse(), last.trim().parse()) {
                (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
                _ => Err(InvalidPorts(part.to_owned())),
            }
        };
        match text {
            "all" => Ok(Self::all()),
            "none" | "" => Ok(Self::default()),
            _ => text.split(',').map(range).collect::<Result<_, _>>().map(Self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_and_ranges_are_parsed() {
        let set: PortSet = "80, 8000-8999".parse().unwrap();
        assert_eq!([79, 80, 8000, 8999, 9000].map(|port| set.contains(port)), [false, true, true, true, false]);
    }

    #[test]
    fn an_invalid_part_is_named_in_the_error() {
        for bad in ["0", "65536", "9-8", "http", "80-"] {
            assert!(format!("1,{bad}").parse::<PortSet>().unwrap_err().to_string().contains(&format!("{bad:?}")));
        }
    }
}

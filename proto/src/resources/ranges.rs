//! Sets of numbers, for resources of type `RANGES`.

use std::fmt;
use std::ops::RangeInclusive;

use crate::v1::value;

/// A set of numbers, such as ports. The spans are kept sorted, and neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges(Vec<(u64, u64)>);

impl Ranges {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, number: u64) -> bool {
        self.0.get(self.0.partition_point(|span| span.1 < number)).is_some_and(|span| span.0 <= number)
    }

    pub fn spans(&self) -> impl Iterator<Item = RangeInclusive<u64>> + '_ {
        self.0.iter().map(|&(begin, end)| begin..=end)
    }

    /// Every number, lowest first.
    pub fn numbers(&self) -> impl Iterator<Item = u64> + '_ {
        self.spans().flatten()
    }

    pub fn union(&self, other: &Self) -> Self {
        self.spans().chain(other.spans()).collect()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.difference(&self.difference(other))
    }

    pub fn difference(&self, other: &Self) -> Self {
        let mut left = Vec::new();
        'spans: for &(mut begin, end) in &self.0 {
            let holes = &other.0[other.0.partition_point(|hole| hole.1 < begin)..];
            for &(hole_begin, hole_end) in holes.iter().take_while(|hole| hole.0 <= end) {
                if hole_begin > begin {
                    left.push((begin, hole_begin - 1));
                }
                if hole_end >= end {
                    continue 'spans;
                }
                begin = hole_end + 1;
            }
            left.push((begin, end));
        }
        Self(left)
    }
}

impl FromIterator<RangeInclusive<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = RangeInclusive<u64>>>(spans: I) -> Self {
        let mut spans: Vec<_> =
            spans.into_iter().filter(|span| !span.is_empty()).map(RangeInclusive::into_inner).collect();
        spans.sort_unstable();
        spans.dedup_by(|next, kept| {
            let joins = next.0 <= kept.1.saturating_add(1);
            if joins {
                kept.1 = kept.1.max(next.1);
            }
            joins
        });
        Self(spans)
    }
}

impl FromIterator<u64> for Ranges {
    fn from_iter<I: IntoIterator<Item = u64>>(numbers: I) -> Self {
        numbers.into_iter().map(|number| number..=number).collect()
    }
}

impl From<RangeInclusive<u64>> for Ranges {
    fn from(span: RangeInclusive<u64>) -> Self {
        Self::from_iter([span])
    }
}

impl From<&value::Ranges> for Ranges {
    fn from(ranges: &value::Ranges) -> Self {
        ranges.range.iter().map(|range| range.begin..=range.end).collect()
    }
}

impl From<&Ranges> for value::Ranges {
    fn from(ranges: &Ranges) -> Self {
        Self { range: ranges.0.iter().map(|&(begin, end)| value::Range { begin, end }).collect() }
    }
}

/// `80-80, 31000-32000`
impl fmt::Display for Ranges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spans: Vec<String> = self.0.iter().map(|(begin, end)| format!("{begin}-{end}")).collect();
        f.pad(&spans.join(", "))
    }
}

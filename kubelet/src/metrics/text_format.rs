//! Prometheus's text format. It is written by hand because usage samples need timestamps, which the client library
//! does not support.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

#[derive(Clone, Copy, Debug)]
pub(crate) enum MetricKind {
    Counter,
    Gauge,
    Histogram,
}

/// One response in the text format. Samples may be added in any order; each family is written as one block.
#[derive(Default)]
pub(crate) struct MetricsPage {
    /// The timestamp that follows each value, with its leading space; or empty.
    time: String,
    families: BTreeMap<String, String>,
}

impl MetricsPage {
    pub(crate) fn at(time: jiff::Timestamp) -> Self {
        Self { time: format!(" {}", time.as_millisecond()), families: BTreeMap::new() }
    }

    pub(crate) fn add(&mut self, kind: MetricKind, name: &str, labels: &[(&str, &str)], value: f64) {
        self.sample(kind, name, "", labels, value);
    }

    pub(super) fn sample(&mut self, kind: MetricKind, family: &str, suffix: &str, labels: &[(&str, &str)], value: f64) {
        let header = || format!("# TYPE {family} {}\n", format!("{kind:?}").to_lowercase());
        let text = self.families.entry(family.to_owned()).or_insert_with(header);
        let quoted = |(label, value): &(&str, &str)| {
            format!("{label}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
        };
        let labels: Vec<_> = labels.iter().map(quoted).collect();
        let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        _ = writeln!(text, "{family}{suffix}{labels} {value}{}", self.time);
    }
}

impl fmt::Display for MetricsPage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.families.values().try_for_each(|family| f.write_str(family))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_is_one_block_and_label_values_are_escaped() {
        let mut page = MetricsPage::at(jiff::Timestamp::from_second(2).unwrap());
        page.add(MetricKind::Gauge, "b", &[("image", "x\"} 1\n\\")], 1.5);
        page.add(MetricKind::Counter, "a", &[], 3e10);
        page.add(MetricKind::Gauge, "b", &[("image", "y"), ("pod", "")], 0.0);
        let expected = "# TYPE a counter\na 30000000000 2000\n\
            # TYPE b gauge\nb{image=\"x\\\"} 1\\n\\\\\"} 1.5 2000\nb{image=\"y\",pod=\"\"} 0 2000\n";
        assert_eq!(page.to_string(), expected);
    }
}

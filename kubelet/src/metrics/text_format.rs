//! Prometheus's text format. It is written by hand because usage samples need timestamps, which the client library
//! does not support.

use std::collections::BTreeMap;
use std::fmt::Write;

use jiff::Timestamp;

pub(crate) type Labels<'a> = [(&'static str, &'a str)];

/// The series that share a name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Family {
    pub(crate) name: &'static str,
    help: &'static str,
    pub(super) kind: MetricKind,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum MetricKind {
    Counter,
    Gauge,
    /// With the upper bounds of its buckets.
    Histogram(&'static [f64]),
}

pub(crate) const fn counter(name: &'static str, help: &'static str) -> Family {
    Family { name, help, kind: MetricKind::Counter }
}

pub(crate) const fn gauge(name: &'static str, help: &'static str) -> Family {
    Family { name, help, kind: MetricKind::Gauge }
}

pub(super) const fn histogram(name: &'static str, buckets: &'static [f64], help: &'static str) -> Family {
    Family { name, help, kind: MetricKind::Histogram(buckets) }
}

impl Family {
    pub(crate) fn write_header(&self, text: &mut String) {
        let kind = match self.kind {
            MetricKind::Counter => "counter",
            MetricKind::Gauge => "gauge",
            MetricKind::Histogram(_) => "histogram",
        };
        _ = writeln!(text, "# HELP {0} {1}\n# TYPE {0} {kind}", self.name, self.help);
    }

    /// Labels are written in upstream's order: by name, with `le` last.
    pub(crate) fn write_sample(
        &self,
        text: &mut String,
        suffix: &str,
        labels: &Labels<'_>,
        value: f64,
        time: Option<Timestamp>,
    ) {
        let mut labels = labels.to_vec();
        labels.sort_unstable_by_key(|(label, _)| (*label == "le", *label));
        text.extend([self.name, suffix]);
        for (index, (label, value)) in labels.iter().enumerate() {
            text.extend([if index == 0 { "{" } else { "," }, label, "=\""]);
            if value.bytes().any(|byte| matches!(byte, b'\\' | b'"' | b'\n')) {
                text.push_str(&value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"));
            } else {
                text.push_str(value);
            }
            text.push_str(if index + 1 == labels.len() { "\"}" } else { "\"" });
        }
        _ = if value == f64::INFINITY { write!(text, " +Inf") } else { write!(text, " {value}") };
        if let Some(time) = time {
            _ = write!(text, " {}", time.as_millisecond());
        }
        text.push('\n');
    }
}

/// One response in the text format. Samples may be added in any order; each family is written as one block.
#[derive(Default)]
pub(crate) struct MetricsPage(BTreeMap<&'static str, String>);

impl MetricsPage {
    pub(crate) fn add(&mut self, family: &Family, labels: &Labels<'_>, value: f64) {
        family.write_sample(self.block(family), "", labels, value, None);
    }

    pub(crate) fn add_at(&mut self, time: Timestamp, family: &Family, labels: &Labels<'_>, value: f64) {
        family.write_sample(self.block(family), "", labels, value, Some(time));
    }

    pub(super) fn block(&mut self, family: &Family) -> &mut String {
        let text = self.0.entry(family.name).or_default();
        if text.is_empty() {
            family.write_header(text);
        }
        text
    }

    pub(crate) fn into_text(self) -> String {
        self.0.into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_is_one_block_and_its_labels_are_sorted_and_escaped() {
        let (mut page, a, b) = (MetricsPage::default(), counter("a", "A."), gauge("b", "B."));
        page.add(&b, &[("image", "x\"} 1\n\\")], 1.5);
        page.add_at(Timestamp::from_second(2).unwrap(), &a, &[], 3e10);
        page.add(&b, &[("pod", ""), ("image", "y")], f64::INFINITY);
        let expected = "# HELP a A.\n# TYPE a counter\na 30000000000 2000\n\
            # HELP b B.\n# TYPE b gauge\nb{image=\"x\\\"} 1\\n\\\\\"} 1.5\nb{image=\"y\",pod=\"\"} +Inf\n";
        assert_eq!(page.into_text(), expected);
    }
}

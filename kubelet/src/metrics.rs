//! The kubelet's counters and histograms, and Prometheus's text format.
//!
//! The format is written by hand because usage samples need timestamps, which the client library does not support.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use mesolet_pod::{PodExt, PodUid};

use crate::sync::lock;
use crate::{PodReports, Stage};

const BUCKET_SECONDS: [f64; 15] = [0.005, 0.025, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 20., 30., 60., 120., 300., 900.];
/// A series with this label is dropped when its pod is gone.
pub(crate) const POD_UID: &str = "pod_uid";

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
pub(crate) struct Metrics(Mutex<BTreeMap<(&'static str, Labels), Series>>);

#[derive(Default)]
struct Series {
    count: u64,
    /// For a histogram: the sum, and the count within each of `BUCKET_SECONDS`.
    durations: Option<(Duration, [u64; BUCKET_SECONDS.len()])>,
}

impl Metrics {
    pub(crate) fn count(&self, name: &'static str, labels: &[(&'static str, &str)]) {
        lock(&self.0).entry((name, owned(labels))).or_default().count += 1;
    }

    pub(crate) fn time(&self, name: &'static str, labels: &[(&'static str, &str)], took: Duration) {
        let mut all = lock(&self.0);
        let series = all.entry((name, owned(labels))).or_default();
        let (sum, buckets) = series.durations.get_or_insert_default();
        (series.count, *sum) = (series.count + 1, *sum + took);
        for (bucket, bound) in buckets.iter_mut().zip(BUCKET_SECONDS) {
            *bucket += u64::from(took.as_secs_f64() <= bound);
        }
    }

    fn forget(&self, uid: &PodUid) {
        let label = (POD_UID, uid.to_string());
        lock(&self.0).retain(|(_, labels), _| !labels.contains(&label));
    }

    /// Adds the series whose names start with `prefix`.
    pub(crate) fn write(&self, prefix: &str, page: &mut MetricsPage) {
        for ((name, labels), series) in lock(&self.0).iter().filter(|((name, _), _)| name.starts_with(prefix)) {
            let labels: Vec<_> = labels.iter().map(|(label, value)| (*label, value.as_str())).collect();
            let Some((sum, buckets)) = series.durations else {
                page.add(Kind::Counter, name, &labels, series.count as f64);
                continue;
            };
            let bounds = BUCKET_SECONDS.iter().map(f64::to_string).chain(["+Inf".to_owned()]);
            for (bound, within) in bounds.zip(buckets.into_iter().chain([series.count])) {
                let labels = [&labels[..], &[("le", &bound)]].concat();
                page.sample(Kind::Histogram, name, "_bucket", &labels, within as f64);
            }
            page.sample(Kind::Histogram, name, "_sum", &labels, sum.as_secs_f64());
            page.sample(Kind::Histogram, name, "_count", &labels, series.count as f64);
        }
    }
}

fn owned(labels: &[(&'static str, &str)]) -> Labels {
    labels.iter().map(|(label, value)| (*label, (*value).to_owned())).collect()
}

/// Counts and times the starts of pods and containers, until it is dropped.
pub(crate) async fn count_starts(metrics: &Metrics, mut reports: PodReports) {
    struct PodStart {
        /// When the pod arrived. `None` once all of its containers have run.
        starting: Option<Instant>,
        /// The latest attempt of each container that has run.
        attempts: BTreeMap<String, u32>,
    }

    let mut pods = BTreeMap::new();
    let process_started = jiff::Timestamp::now().as_second();
    loop {
        let report = reports.next().await;
        if report.stage == Stage::Gone {
            metrics.forget(&report.uid);
            pods.remove(&report.uid);
            continue;
        }
        let new = || PodStart { starting: Some(Instant::now()), attempts: BTreeMap::new() };
        let pod = pods.entry(report.uid.clone()).or_insert_with(new);
        // Starts that an earlier process made are not counted.
        let adopted = report.status.start_time.as_ref().is_some_and(|time| time.0.as_second() < process_started);
        for log in &report.logs {
            let last = pod.attempts.get(&log.container).copied();
            if last.is_none_or(|last| last < log.attempt) {
                pod.attempts.insert(log.container.clone(), log.attempt);
                let regular = report.pod.containers().iter().any(|container| container.name == log.container);
                let kind = if regular { "container" } else { "init_container" };
                if !adopted || last.is_some() {
                    metrics.count("kubelet_started_containers_total", &[("container_type", kind)]);
                }
            }
        }
        let all_ran = report.pod.containers().iter().all(|container| pod.attempts.contains_key(&container.name));
        if let Some(arrived) = pod.starting.take_if(|_| all_ran).filter(|_| !adopted) {
            metrics.count("kubelet_started_pods_total", &[]);
            metrics.time("kubelet_pod_start_duration_seconds", &[], arrived.elapsed());
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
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

    pub(crate) fn add(&mut self, kind: Kind, name: &str, labels: &[(&str, &str)], value: f64) {
        self.sample(kind, name, "", labels, value);
    }

    fn sample(&mut self, kind: Kind, family: &str, suffix: &str, labels: &[(&str, &str)], value: f64) {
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
        page.add(Kind::Gauge, "b", &[("image", "x\"} 1\n\\")], 1.5);
        page.add(Kind::Counter, "a", &[], 3e10);
        page.add(Kind::Gauge, "b", &[("image", "y"), ("pod", "")], 0.0);
        let expected = "# TYPE a counter\na 30000000000 2000\n\
            # TYPE b gauge\nb{image=\"x\\\"} 1\\n\\\\\"} 1.5 2000\nb{image=\"y\",pod=\"\"} 0 2000\n";
        assert_eq!(page.to_string(), expected);
    }

    #[test]
    fn a_pods_series_are_dropped_with_it() {
        let metrics = Metrics::default();
        ["gone", "here", "here"].into_iter().for_each(|uid| metrics.count("c", &[(POD_UID, uid)]));
        metrics.forget(&PodUid::new("gone").unwrap());
        assert_eq!(text(&metrics), "# TYPE c counter\nc{pod_uid=\"here\"} 2\n");
    }

    fn text(metrics: &Metrics) -> String {
        let mut page = MetricsPage::default();
        metrics.write("", &mut page);
        page.to_string()
    }

    #[test]
    fn buckets_are_cumulative() {
        let metrics = Metrics::default();
        [1, 2000].into_iter().for_each(|seconds| metrics.time("t", &[], Duration::from_secs(seconds)));
        let text = text(&metrics);
        assert!(text.starts_with("# TYPE t histogram\n"), "{text}");
        assert!(text.contains("{le=\"0.5\"} 0\nt_bucket{le=\"1\"} 1\n"), "{text}");
        assert!(text.ends_with("{le=\"900\"} 1\nt_bucket{le=\"+Inf\"} 2\nt_sum 2001\nt_count 2\n"), "{text}");
    }
}

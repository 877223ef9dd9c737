//! The kubelet's counters and histograms. `text_format` writes them for Prometheus.

mod text_format;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use mesolet_pod::{PodExt, PodUid};

pub(crate) use self::text_format::{MetricKind, MetricsPage};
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
    pub(crate) fn increment(&self, name: &'static str, labels: &[(&'static str, &str)]) {
        lock(&self.0).entry((name, owned(labels))).or_default().count += 1;
    }

    pub(crate) fn observe(&self, name: &'static str, labels: &[(&'static str, &str)], took: Duration) {
        let mut all = lock(&self.0);
        let series = all.entry((name, owned(labels))).or_default();
        let (sum, buckets) = series.durations.get_or_insert_default();
        (series.count, *sum) = (series.count + 1, *sum + took);
        for (bucket, bound) in buckets.iter_mut().zip(BUCKET_SECONDS) {
            *bucket += u64::from(took.as_secs_f64() <= bound);
        }
    }

    fn remove_pod(&self, uid: &PodUid) {
        let label = (POD_UID, uid.to_string());
        lock(&self.0).retain(|(_, labels), _| !labels.contains(&label));
    }

    /// Adds the series whose names start with `prefix`.
    pub(crate) fn write(&self, prefix: &str, page: &mut MetricsPage) {
        for ((name, labels), series) in lock(&self.0).iter().filter(|((name, _), _)| name.starts_with(prefix)) {
            let labels: Vec<_> = labels.iter().map(|(label, value)| (*label, value.as_str())).collect();
            let Some((sum, buckets)) = series.durations else {
                page.add(MetricKind::Counter, name, &labels, series.count as f64);
                continue;
            };
            let bounds = BUCKET_SECONDS.iter().map(f64::to_string).chain(["+Inf".to_owned()]);
            for (bound, within) in bounds.zip(buckets.into_iter().chain([series.count])) {
                let labels = [&labels[..], &[("le", &bound)]].concat();
                page.sample(MetricKind::Histogram, name, "_bucket", &labels, within as f64);
            }
            page.sample(MetricKind::Histogram, name, "_sum", &labels, sum.as_secs_f64());
            page.sample(MetricKind::Histogram, name, "_count", &labels, series.count as f64);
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
        arrived: Option<Instant>,
        /// The latest attempt of each container that has run.
        attempts: BTreeMap<String, u32>,
    }

    let mut pods = BTreeMap::new();
    let process_started = jiff::Timestamp::now().as_second();
    loop {
        let report = reports.next().await;
        if report.stage == Stage::Gone {
            metrics.remove_pod(&report.uid);
            pods.remove(&report.uid);
            continue;
        }
        let new = || PodStart { arrived: Some(Instant::now()), attempts: BTreeMap::new() };
        let pod = pods.entry(report.uid.clone()).or_insert_with(new);
        // Starts that an earlier process made are not counted.
        let adopted = report.status.start_time.as_ref().is_some_and(|time| time.0.as_second() < process_started);
        for log in &report.logs {
            let last = pod.attempts.get(&log.container).copied();
            if last.is_none_or(|last| last < log.attempt) {
                pod.attempts.insert(log.container.clone(), log.attempt);
                let kind = container_type(&report.pod, &log.container);
                if !adopted || last.is_some() {
                    metrics.increment("kubelet_started_containers_total", &[("container_type", kind)]);
                }
            }
        }
        let all_ran = report.pod.containers().iter().all(|container| pod.attempts.contains_key(&container.name));
        if let Some(arrived) = pod.arrived.take_if(|_| all_ran).filter(|_| !adopted) {
            metrics.increment("kubelet_started_pods_total", &[]);
            metrics.observe("kubelet_pod_start_duration_seconds", &[], arrived.elapsed());
        }
    }
}

/// The upstream kubelet's value for the label `container_type`.
fn container_type(pod: &Pod, name: &str) -> &'static str {
    if pod.containers().iter().any(|container| container.name == name) {
        "container"
    } else if pod.init_containers().iter().any(|container| container.name == name) {
        "init_container"
    } else {
        "ephemeral_container"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_container_has_upstreams_label() {
        let spec = serde_json::json!({"spec": {
            "initContainers": [{"name": "i"}], "containers": [{"name": "c"}], "ephemeralContainers": [{"name": "e"}],
        }});
        let pod = serde_json::from_value(spec).unwrap();
        let labels = ["i", "c", "e"].map(|name| container_type(&pod, name));
        assert_eq!(labels, ["init_container", "container", "ephemeral_container"]);
    }

    #[test]
    fn a_pods_series_are_dropped_with_it() {
        let metrics = Metrics::default();
        ["gone", "here", "here"].into_iter().for_each(|uid| metrics.increment("c", &[(POD_UID, uid)]));
        metrics.remove_pod(&PodUid::new("gone").unwrap());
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
        [1, 2000].into_iter().for_each(|seconds| metrics.observe("t", &[], Duration::from_secs(seconds)));
        let text = text(&metrics);
        assert!(text.starts_with("# TYPE t histogram\n"), "{text}");
        assert!(text.contains("{le=\"0.5\"} 0\nt_bucket{le=\"1\"} 1\n"), "{text}");
        assert!(text.ends_with("{le=\"900\"} 1\nt_bucket{le=\"+Inf\"} 2\nt_sum 2001\nt_count 2\n"), "{text}");
    }
}

//! The counters and histograms that the kubelet records as it works. `server::prometheus` serves them.
//!
//! - `families`: their names and buckets. `text_format`: writes them for Prometheus.
//! - `runtime`, `api_client`, `volumes`: what is recorded of the runtime, the API server and the pods' volumes.

mod api_client;
pub(crate) mod families;
mod runtime;
mod text_format;
mod volumes;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use mesolet_pod::{Bytes, NamespacedName, PodUid};
use tokio::time::Instant;

pub(crate) use self::runtime::MeasuredRuntime;
use self::text_format::MetricKind;
pub(crate) use self::text_format::{Family, Labels, MetricsPage, counter, gauge};
pub(crate) use self::volumes::MountTimer;
use crate::sync::lock;

type OwnedLabels = Vec<(&'static str, String)>;

/// Only the series of probes have labels that a pod chooses, and those are dropped with the pod.
pub(crate) struct Metrics {
    series: Mutex<BTreeMap<(&'static str, OwnedLabels), Series>>,
    volumes: Mutex<volumes::VolumeStates>,
    last_relist: Mutex<Option<Instant>>,
}

struct Series {
    family: Family,
    /// For a histogram, its sum.
    value: f64,
    /// For a histogram, the observations in each bucket alone. The last is `+Inf`.
    buckets: Box<[u64]>,
}

/// Records the time since its creation when it is dropped.
#[must_use]
pub(crate) struct Timer<'a> {
    metrics: &'a Metrics,
    family: &'a Family,
    labels: OwnedLabels,
    began: Instant,
}

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        self.metrics.observe(self.family, &borrowed(&self.labels), self.began.elapsed());
    }
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = Self { series: Mutex::default(), volumes: Mutex::default(), last_relist: Mutex::default() };
        for (family, labels) in families::INITIAL {
            metrics.declare(family, labels);
        }
        metrics
    }
}

impl Metrics {
    /// Serves the series as zero until something is recorded in it.
    fn declare(&self, family: &Family, labels: &Labels<'_>) {
        self.update(family, labels, |_| {});
    }

    pub(crate) fn increment(&self, family: &Family, labels: &Labels<'_>) {
        self.add(family, labels, 1.0);
    }

    pub(crate) fn add(&self, family: &Family, labels: &Labels<'_>, amount: f64) {
        self.update(family, labels, |series| series.value += amount);
    }

    pub(crate) fn set(&self, family: &Family, labels: &Labels<'_>, value: f64) {
        self.update(family, labels, |series| series.value = value);
    }

    pub(crate) fn observe(&self, family: &Family, labels: &Labels<'_>, took: Duration) {
        self.observe_value(family, labels, took.as_secs_f64());
    }

    pub(crate) fn observe_value(&self, family: &Family, labels: &Labels<'_>, value: f64) {
        let MetricKind::Histogram(bounds) = family.kind else { return };
        self.update(family, labels, |series| {
            series.value += value;
            series.buckets[bounds.partition_point(|bound| *bound < value)] += 1;
        });
    }

    pub(crate) fn time<'a>(&'a self, family: &'a Family, labels: &Labels<'_>) -> Timer<'a> {
        Timer { metrics: self, family, labels: owned(labels), began: Instant::now() }
    }

    fn update(&self, family: &Family, labels: &Labels<'_>, change: impl FnOnce(&mut Series)) {
        let buckets = if let MetricKind::Histogram(bounds) = family.kind { bounds.len() + 1 } else { 0 };
        let new = || Series { family: *family, value: 0.0, buckets: vec![0; buckets].into() };
        change(lock(&self.series).entry((family.name, owned(labels))).or_insert_with(new));
    }

    /// Times one periodic listing of all pods, which is what upstream's PLEG calls a relist.
    pub(crate) async fn time_relist<T, E>(&self, listing: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let timer = self.time(&families::RELIST_DURATION, &[]);
        let last = lock(&self.last_relist).replace(timer.began);
        if let Some(last) = last {
            self.observe(&families::RELIST_INTERVAL, &[], timer.began - last);
        }
        listing.await.inspect(|_| self.set(&families::RELIST_LAST_SEEN, &[], jiff::Timestamp::now().as_second() as f64))
    }

    pub(crate) fn observe_pull(&self, size: Bytes, took: Duration) {
        self.observe(&families::IMAGE_PULL_DURATION, &[("image_size_in_bytes", size_range(size))], took);
    }

    /// Drops what was kept about a pod that is gone.
    pub(crate) fn remove_pod(&self, uid: &PodUid, pod: &NamespacedName) {
        lock(&self.volumes).remove(uid);
        lock(&self.series).retain(|(_, labels), _| {
            let value = |name| labels.iter().find(|(label, _)| *label == name).map(|(_, value)| value.as_str());
            match value("pod_uid") {
                Some(other) => other != uid.as_str(),
                None => value("pod") != Some(&pod.name) || value("namespace") != Some(&pod.namespace),
            }
        });
    }

    /// Adds the series of the families whose names are `wanted`.
    pub(crate) fn write(&self, page: &mut MetricsPage, wanted: impl Fn(&str) -> bool) {
        for ((_, labels), series) in lock(&self.series).iter().filter(|((name, _), _)| wanted(name)) {
            let (family, labels) = (&series.family, borrowed(labels));
            let MetricKind::Histogram(bounds) = family.kind else {
                page.add(family, &labels, series.value);
                continue;
            };
            let (text, mut count) = (page.block(family), 0);
            for (bound, within) in bounds.iter().map(f64::to_string).chain(["+Inf".to_owned()]).zip(&series.buckets) {
                count += within;
                family.write_sample(text, "_bucket", &[&labels[..], &[("le", &bound)]].concat(), count as f64, None);
            }
            family.write_sample(text, "_sum", &labels, series.value, None);
            family.write_sample(text, "_count", &labels, count as f64, None);
        }
    }

    /// The samples whose names start with `prefix`, without buckets and sums.
    #[cfg(test)]
    pub(crate) fn samples(&self, prefix: &str) -> Vec<String> {
        let mut page = MetricsPage::default();
        self.write(&mut page, |_| true);
        self.write_volumes(&mut page);
        let is_wanted = |line: &&str| line.starts_with(prefix) && !line.contains("_bucket") && !line.contains("_sum");
        page.into_text().lines().filter(is_wanted).map(str::to_owned).collect()
    }
}

fn owned(labels: &Labels<'_>) -> OwnedLabels {
    labels.iter().map(|(label, value)| (*label, (*value).to_owned())).collect()
}

fn borrowed(labels: &OwnedLabels) -> Vec<(&'static str, &str)> {
    labels.iter().map(|(label, value)| (*label, value.as_str())).collect()
}

/// Upstream's value for the label `image_size_in_bytes`.
fn size_range(size: Bytes) -> &'static str {
    const LOWER_BOUNDS_IN_MEBIBYTES: [(u64, &str); 12] = [
        (0, "0-10MB"),
        (10, "10MB-100MB"),
        (100, "100MB-500MB"),
        (500, "500MB-1GB"),
        (1 << 10, "1GB-5GB"),
        (5 << 10, "5GB-10GB"),
        (10 << 10, "10GB-20GB"),
        (20 << 10, "20GB-30GB"),
        (30 << 10, "30GB-40GB"),
        (40 << 10, "40GB-60GB"),
        (60 << 10, "60GB-100GB"),
        (100 << 10, "GT100GB"),
    ];
    LOWER_BOUNDS_IN_MEBIBYTES.iter().rfind(|(bound, _)| size.0 > bound << 20).map_or("N/A", |(_, range)| range)
}

#[cfg(test)]
mod tests {
    use super::families::*;
    use super::*;

    #[test]
    fn a_pods_series_are_dropped_with_it() {
        let metrics = Metrics::default();
        for (pod, uid) in [("a", "gone"), ("a", "replacement"), ("b", "other")] {
            metrics.increment(&PROBES, &[("namespace", "n"), ("pod", pod), ("pod_uid", uid)]);
            metrics.observe(&PROBE_DURATION, &[("namespace", "n"), ("pod", pod)], Duration::ZERO);
        }
        metrics.remove_pod(&PodUid::new("gone").unwrap(), &NamespacedName { namespace: "n".into(), name: "a".into() });
        let expected = [
            r#"prober_probe_duration_seconds_count{namespace="n",pod="b"} 1"#,
            r#"prober_probe_total{namespace="n",pod="a",pod_uid="replacement"} 1"#,
            r#"prober_probe_total{namespace="n",pod="b",pod_uid="other"} 1"#,
        ];
        assert_eq!(metrics.samples("prober"), expected);
    }

    #[test]
    fn buckets_are_cumulative_and_include_their_bound() {
        let (metrics, mut page) = (Metrics::default(), MetricsPage::default());
        for value in [1.0, 2000.0] {
            metrics.observe_value(&text_format::histogram("t", &[0.5, 1.0, 2.0], ""), &[("x", "y")], value);
        }
        metrics.write(&mut page, |name| name == "t");
        let expected = [
            r#"t_bucket{x="y",le="0.5"} 0"#,
            r#"t_bucket{x="y",le="1"} 1"#,
            r#"t_bucket{x="y",le="2"} 1"#,
            r#"t_bucket{x="y",le="+Inf"} 2"#,
            r#"t_sum{x="y"} 2001"#,
            r#"t_count{x="y"} 2"#,
        ];
        assert_eq!(Vec::from_iter(page.into_text().lines().skip(2)), expected);
    }

    #[tokio::test]
    async fn a_failed_relist_is_timed_but_is_no_sign_of_life() {
        let metrics = Metrics::default();
        for _ in 0..2 {
            metrics.time_relist(async { Err::<(), _>("down") }).await.unwrap_err();
        }
        let expected = ["kubelet_pleg_relist_duration_seconds_count 2", "kubelet_pleg_relist_interval_seconds_count 1"];
        assert_eq!(metrics.samples("kubelet_pleg"), expected);
        metrics.time_relist(async { Ok::<_, ()>(()) }).await.unwrap();
        assert_eq!(metrics.samples("kubelet_pleg_last_seen_seconds").len(), 1);
    }

    #[test]
    fn an_images_size_falls_in_one_range() {
        let ranges = [0, 1, 10 << 20, (10 << 20) + 1, 1 << 40].map(|size| size_range(Bytes(size)));
        assert_eq!(ranges, ["N/A", "0-10MB", "0-10MB", "10MB-100MB", "GT100GB"]);
    }
}

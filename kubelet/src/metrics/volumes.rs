//! The series on mounting and unmounting the pods' volumes.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Volume;
use mesolet_pod::PodUid;
use tokio::time::Instant;

use super::families::{STORAGE_DURATION, VOLUME_TOTAL_DURATION};
use super::{Family, Metrics, MetricsPage, gauge};
use crate::sync::lock;

const TOTAL_VOLUMES: Family = gauge("volume_manager_total_volumes", "Volumes that are mounted, or should be.");

/// By pod, and then by the volume's name.
pub(super) type VolumeStates = BTreeMap<PodUid, BTreeMap<String, VolumeState>>;

pub(super) struct VolumeState {
    plugin: &'static str,
    /// `None` once it is mounted.
    wanted_since: Option<Instant>,
}

/// One attempt to mount or refresh a volume.
#[must_use]
pub(crate) struct MountTimer<'a> {
    metrics: &'a Metrics,
    uid: &'a PodUid,
    volume: &'a Volume,
    began: Instant,
}

impl MountTimer<'_> {
    pub(crate) fn end(self, succeeded: bool) {
        let Self { metrics, uid, volume, began } = self;
        metrics.observe_storage("volume_mount", plugin(volume), succeeded, began.elapsed());
        let mark_mounted = || lock(&metrics.volumes).get_mut(uid)?.get_mut(&volume.name)?.wanted_since.take();
        if succeeded && let Some(since) = mark_mounted() {
            let labels = [("operation_name", "overall_volume_mount"), ("plugin_name", plugin(volume))];
            metrics.observe(&VOLUME_TOTAL_DURATION, &labels, since.elapsed());
        }
    }
}

impl Metrics {
    pub(crate) fn time_mount<'a>(&'a self, uid: &'a PodUid, volume: &'a Volume) -> MountTimer<'a> {
        let began = Instant::now();
        let state = VolumeState { plugin: plugin(volume), wanted_since: Some(began) };
        lock(&self.volumes).entry(uid.clone()).or_default().entry(volume.name.clone()).or_insert(state);
        MountTimer { metrics: self, uid, volume, began }
    }

    /// A pod's volumes are unmounted together, so each is recorded with the time that all of them took.
    pub(crate) async fn time_unmount<E>(
        &self,
        uid: &PodUid,
        unmount: impl Future<Output = Result<(), E>>,
    ) -> Result<(), E> {
        let began = Instant::now();
        let result = unmount.await;
        let mut pods = lock(&self.volumes);
        for volume in pods.get(uid).into_iter().flat_map(BTreeMap::values).filter(|it| it.wanted_since.is_none()) {
            self.observe_storage("volume_unmount", volume.plugin, result.is_ok(), began.elapsed());
        }
        result.inspect(|()| _ = pods.remove(uid))
    }

    fn observe_storage(&self, operation: &str, plugin: &str, succeeded: bool, took: Duration) {
        let status = if succeeded { "success" } else { "fail-unknown" };
        let labels =
            [("migrated", "false"), ("operation_name", operation), ("status", status), ("volume_plugin", plugin)];
        self.observe(&STORAGE_DURATION, &labels, took);
    }

    pub(crate) fn write_volumes(&self, page: &mut MetricsPage) {
        let mut by_plugin = BTreeMap::<_, (u32, u32)>::new();
        for volume in lock(&self.volumes).values().flat_map(BTreeMap::values) {
            let (actual, desired) = by_plugin.entry(volume.plugin).or_default();
            *actual += u32::from(volume.wanted_since.is_none());
            *desired += 1;
        }
        for (plugin, (actual, desired)) in by_plugin {
            for (state, count) in [("actual_state_of_world", actual), ("desired_state_of_world", desired)] {
                page.add(&TOTAL_VOLUMES, &[("plugin_name", plugin), ("state", state)], count.into());
            }
        }
    }
}

fn plugin(volume: &Volume) -> &'static str {
    let plugins = [
        (volume.config_map.is_some(), "kubernetes.io/configmap"),
        (volume.downward_api.is_some(), "kubernetes.io/downward-api"),
        (volume.empty_dir.is_some(), "kubernetes.io/empty-dir"),
        (volume.host_path.is_some(), "kubernetes.io/host-path"),
        (volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some(), "kubernetes.io/local-volume"),
        (volume.projected.is_some(), "kubernetes.io/projected"),
        (volume.secret.is_some(), "kubernetes.io/secret"),
    ];
    plugins.into_iter().find_map(|(matches, name)| matches.then_some(name)).unwrap_or("n/a")
}

//! Fixtures that the unit tests of several modules share.

use std::sync::Arc;

use mesolet_config::KubeletConfig;
use mesolet_pod::{Bytes, Millicpus, PodBundle, PodExt, PodUid, manifest};
use mesolet_podsource::Source;
use mesolet_runtime::RuntimeFeatures;

use crate::events::{EventLog, EventRecorder};
use crate::pod_context::PodContext;
use crate::{Capacity, LocalNode, MachineInfo, PodReport, Stage};

/// A pod on a node whose files are in a temporary directory.
pub(crate) struct Fixture {
    pub(crate) bundle: PodBundle,
    pub(crate) node: LocalNode,
    pub(crate) settings: Arc<KubeletConfig>,
    pub(crate) runtime: Arc<RuntimeFeatures>,
    events: EventRecorder,
    _dir: tempfile::TempDir,
}

/// Parses a manifest. `rest` is the YAML after the pod's `kind`, and may continue with other documents.
pub(crate) fn bundle(rest: &str) -> PodBundle {
    let text = format!("apiVersion: v1\nkind: Pod\n{rest}");
    let workload = manifest::parse("test.yaml", text.as_bytes()).unwrap().workloads.remove(0);
    workload.into_bundle(PodUid::new("uid").unwrap())
}

pub(crate) fn settings<T: mesolet_config::Settings>(flags: &[(&str, &str)]) -> T {
    T::with_flags(flags)
}

pub(crate) fn report(uid: &str, stage: Stage) -> PodReport {
    let (uid, source) = (PodUid::new(uid).unwrap(), Source::File);
    PodReport {
        uid,
        pod: Arc::default(),
        source,
        status: Default::default(),
        stage,
        requests: Default::default(),
        removal: None,
        logs: Vec::new(),
    }
}

impl Fixture {
    pub(crate) fn new(rest: &str, flags: &[(&str, &str)]) -> Self {
        let (bundle, dir) = (bundle(rest), tempfile::tempdir().unwrap());
        let settings = Arc::new(settings(flags));
        let events = Arc::new(EventLog::new(Arc::default(), false)).recorder(bundle.uid(), bundle.pod().full_name());
        Self { bundle, node: LocalNode::in_dir(dir.path()), settings, runtime: Arc::default(), events, _dir: dir }
    }

    pub(crate) fn context(&self) -> PodContext<'_> {
        let capacity = Capacity { cpus: Millicpus(1500), memory: Bytes(700 << 20) };
        PodContext {
            node: &self.node,
            settings: self.settings.clone(),
            machine: MachineInfo { capacity, allocatable: capacity, allocated: None },
            runtime: self.runtime.clone(),
            uid: self.bundle.uid(),
            pod: self.bundle.pod(),
            objects: self.bundle.referenced_objects().as_ref(),
            seen: None,
            pod_ips: &[],
            events: &self.events,
        }
    }
}

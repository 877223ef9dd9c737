//! A pod on a node, for tests that need no runtime.

use std::sync::Arc;

use mesolet_config::KubeletConfig;
use mesolet_pod::{Bundle, Bytes, Millicpus, PodUid, manifest};

use super::PodContext;
use crate::events::{Events, Recorder};
use crate::{Capacity, MachineInfo, Node};

pub(crate) struct Fixture {
    pub(crate) bundle: Bundle,
    pub(crate) node: Node,
    pub(crate) settings: Arc<KubeletConfig>,
    events: Events,
    _dir: tempfile::TempDir,
}

/// `rest` follows the pod's kind, and may go on to other documents.
pub(crate) fn bundle(rest: &str) -> Bundle {
    let text = format!("apiVersion: v1\nkind: Pod\n{rest}");
    let workload = manifest::parse("test.yaml", text.as_bytes()).unwrap().workloads.remove(0);
    workload.into_bundle(PodUid::new("uid").unwrap())
}

impl Fixture {
    pub(crate) fn new(rest: &str, flags: &[(&str, &str)]) -> Self {
        let (bundle, dir) = (bundle(rest), tempfile::tempdir().unwrap());
        let settings = Arc::new(mesolet_config::Settings::with_flags(flags));
        let events = Arc::new(Recorder::default()).about(bundle.uid(), bundle.pod());
        Self { bundle, node: Node::in_dir(dir.path()), settings, events, _dir: dir }
    }

    pub(crate) fn context(&self) -> PodContext<'_> {
        let capacity = Capacity { cpus: Millicpus(1500), memory: Bytes(700 << 20) };
        PodContext {
            node: &self.node,
            settings: self.settings.clone(),
            machine: MachineInfo { capacity, allocatable: capacity, allocated: None },
            uid: self.bundle.uid(),
            pod: self.bundle.pod(),
            objects: self.bundle.companions().as_ref(),
            pod_ips: &[],
            events: &self.events,
        }
    }
}

//! A model of an API server: pods and Nodes, their versions, and a watch that may lag.

use std::collections::{BTreeMap, VecDeque};

use k8s_openapi::DeepMerge;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use mesolet_contract::TaskId;
use mesolet_contract::annotations::{AGENT_ID, TASK_ID};
use mesolet_kubeapi::Watched;
use mesolet_pod::PodUid;
use mesolet_pod::admission::PREEMPT_ANNOTATION;
use mesolet_proto::v1::AgentId;
use serde_json::{Value, json};

use crate::cluster::nodes::NodeWrite;
use crate::cluster::nodes::object::ObservedNode;
use crate::cluster::pods::PodWrite;
use crate::cluster::work_queue::{WriteFailed, WriteResult};

#[derive(Clone, Default)]
pub(super) struct FakeApiServer {
    pub(super) pods: BTreeMap<PodUid, Pod>,
    pub(super) nodes: BTreeMap<String, Node>,
    pub(super) pod_events: VecDeque<Watched<Pod>>,
    pub(super) node_events: VecDeque<Watched<Box<ObservedNode>>>,
    pub(super) version: u64,
}

pub(super) fn bound_task(pod: &Pod) -> Option<TaskId> {
    pod.metadata.annotations.as_ref()?.get(TASK_ID)?.parse().ok()
}

pub(super) fn has_ready_kubelet(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|it| it.reason.as_deref() == Some("KubeletReady"))
}

impl FakeApiServer {
    fn next_version(&mut self) -> Option<String> {
        self.version += 1;
        Some(self.version.to_string())
    }

    pub(super) fn put_pod(&mut self, uid: &PodUid, mut pod: Pod) -> Pod {
        (pod.metadata.uid, pod.metadata.resource_version) = (Some(uid.to_string()), self.next_version());
        self.pods.insert(uid.clone(), pod.clone());
        self.pod_events.push_back(Watched::Applied(pod.clone()));
        pod
    }

    pub(super) fn delete(&mut self, uid: &PodUid, force: bool) {
        let Some(mut pod) = self.pods.get(uid).cloned() else { return };
        if force || pod.spec.as_ref().unwrap().node_name.is_none() {
            self.pods.remove(uid);
            self.pod_events.push_back(Watched::Deleted(pod));
        } else {
            pod.metadata.deletion_timestamp = Some(Time(jiff::Timestamp::UNIX_EPOCH));
            pod.metadata.deletion_grace_period_seconds = Some(30);
            self.put_pod(uid, pod);
        }
    }

    pub(super) fn patch_status(&mut self, uid: &PodUid, patch: Value) -> Option<Pod> {
        let mut pod = self.pods.get(uid)?.clone();
        pod.status.get_or_insert_default().merge_from(serde_json::from_value(patch).unwrap());
        Some(self.put_pod(uid, pod))
    }

    pub(super) fn write_pod(&mut self, uid: &PodUid, write: &PodWrite) -> WriteResult<Pod> {
        let annotated = |pod: &Pod, task: &TaskId, agent: &AgentId| {
            let mut pod = pod.clone();
            let pairs = [(TASK_ID.to_owned(), task.to_string()), (AGENT_ID.to_owned(), agent.to_string())];
            pod.metadata.annotations.get_or_insert_default().extend(pairs);
            pod
        };
        match (write, self.pods.get(uid)) {
            (PodWrite::Bind { node, task, agent }, Some(pod)) if pod.spec.as_ref().unwrap().node_name.is_none() => {
                let mut pod = annotated(pod, task, agent);
                pod.spec.as_mut().unwrap().node_name = Some(node.clone());
                self.put_pod(uid, pod);
            }
            (PodWrite::Annotate { task, agent, version }, Some(pod)) if *version == pod.metadata.resource_version => {
                return Ok(Some(self.put_pod(uid, annotated(pod, task, agent))));
            }
            (PodWrite::Reject { status, version }, Some(pod)) if *version == pod.metadata.resource_version => {
                return Ok(self.patch_status(uid, status.clone()));
            }
            (PodWrite::PreemptOnNode, Some(pod)) => {
                let mut pod = pod.clone();
                pod.metadata.annotations.get_or_insert_default().insert(PREEMPT_ANNOTATION.into(), uid.to_string());
                return Ok(Some(self.put_pod(uid, pod)));
            }
            (
                PodWrite::Bind { .. } | PodWrite::Annotate { .. } | PodWrite::Reject { .. } | PodWrite::PreemptOnNode,
                _,
            ) => {
                return Err(WriteFailed);
            }
            (PodWrite::Status(patch), _) => return Ok(self.patch_status(uid, patch.clone())),
            (PodWrite::Preempt, _) => self.delete(uid, false),
            (PodWrite::ForceDelete, _) => self.delete(uid, true),
        }
        Ok(None)
    }

    pub(super) fn write_node(&mut self, name: &str, write: &NodeWrite) -> WriteResult<Node> {
        let node: Node = match (write, self.nodes.get(name)) {
            (NodeWrite::Create(node), None) => serde_json::from_value(node.clone()).unwrap(),
            (NodeWrite::Patch(patch), Some(node)) => {
                let mut node = node.clone();
                let labels = node.metadata.labels.get_or_insert_default();
                for (key, value) in patch["metadata"]["labels"].as_object().unwrap() {
                    labels.remove(key);
                    labels.extend(value.as_str().map(|value| (key.clone(), value.to_owned())));
                }
                let annotations = node.metadata.annotations.get_or_insert_default();
                for (key, value) in patch["metadata"]["annotations"].as_object().unwrap() {
                    annotations.remove(key);
                    annotations.extend(value.as_str().map(|value| (key.clone(), value.to_owned())));
                }
                node
            }
            (NodeWrite::PatchStatus(patch), Some(node)) => {
                Node { status: serde_json::from_value(json!(patch["status"])).unwrap(), ..node.clone() }
            }
            (NodeWrite::Delete(only), Some(node)) if only.resource_version == node.metadata.resource_version => {
                self.node_events.extend(self.nodes.remove(name).map(|node| Watched::Deleted(ObservedNode::of(&node))));
                return Ok(None);
            }
            (NodeWrite::RenewLease(_), _) | (NodeWrite::Delete(_), None) => return Ok(None),
            _ => return Err(WriteFailed),
        };
        Ok(Some(self.put_node(name, node)))
    }

    pub(super) fn put_node(&mut self, name: &str, mut node: Node) -> Node {
        node.metadata.resource_version = self.next_version();
        node.metadata.uid = node.metadata.uid.or(node.metadata.resource_version.clone());
        self.nodes.insert(name.to_owned(), node.clone());
        self.node_events.push_back(Watched::Applied(ObservedNode::of(&node)));
        node
    }
}

//! The pods of one executor's tasks. They come and go one at a time, so only the first update is a snapshot.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{EnvVar, Pod};
use mesolet_pod::{PodBundle, PodUid, stable_uid};

use crate::{Removal, Update};

/// An environment variable, from which monitoring tools can tell which executor's Mesos container a pod belongs to.
const CONTAINER_UUID: &str = "MESOS_EXECUTOR_CONTAINER_UUID";

#[derive(Debug)]
pub struct MesosSource {
    container_uuid: String,
    /// For each pod, a digest of the fields that cannot change in place. `stable_uid` computes it, hence the type.
    immutable_digests: BTreeMap<PodUid, PodUid>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RefusedUpdate {
    #[error("the pod has ended or is being stopped")]
    NotRunning,
    #[error("the update changes what cannot change while a pod runs; launch it as a new pod")]
    NotInPlace,
}

impl MesosSource {
    /// Also returns the first snapshot, of the pods that an earlier process ran, so that the kubelet keeps their
    /// containers.
    pub fn open<'a>(container_uuid: String, recovered: impl IntoIterator<Item = &'a PodBundle>) -> (Self, Update) {
        let mut source = Self { container_uuid, immutable_digests: BTreeMap::new() };
        let snapshot = recovered.into_iter().map(|bundle| source.register(bundle)).collect();
        (source, Update::Snapshot(snapshot))
    }

    pub fn add(&mut self, bundle: &PodBundle) -> Update {
        Update::Upsert(self.register(bundle))
    }

    /// Refuses a removed pod, and a change to an immutable field. Resources are among them: only an API server
    /// resizes pods.
    pub fn update(&mut self, bundle: &PodBundle) -> Result<Update, RefusedUpdate> {
        match self.immutable_digests.get(bundle.uid()) {
            None => Err(RefusedUpdate::NotRunning),
            Some(known) if *known != digest(bundle) => Err(RefusedUpdate::NotInPlace),
            Some(_) => Ok(self.add(bundle)),
        }
    }

    pub fn remove(&mut self, uid: PodUid, removal: Removal) -> Update {
        self.immutable_digests.remove(&uid);
        Update::Remove(uid, removal)
    }

    fn register(&mut self, bundle: &PodBundle) -> PodBundle {
        self.immutable_digests.insert(bundle.uid().clone(), digest(bundle));
        self.with_container_uuid(bundle)
    }

    /// Adds the executor's container ID to the environment of every container. [`Self::add`] does this too; call it
    /// directly for a pod whose updates come from an API server.
    pub fn with_container_uuid(&self, bundle: &PodBundle) -> PodBundle {
        let mut pod = Pod::clone(bundle.pod());
        if let Some(spec) = &mut pod.spec {
            let regular = spec.init_containers.iter_mut().flatten().chain(&mut spec.containers).map(|it| &mut it.env);
            for env in regular.chain(spec.ephemeral_containers.iter_mut().flatten().map(|it| &mut it.env)) {
                let env = env.get_or_insert_default();
                env.retain(|variable| variable.name != CONTAINER_UUID);
                // The variable goes first, so that the pod's own variables can refer to it.
                let value = Some(self.container_uuid.clone());
                env.insert(0, EnvVar { name: CONTAINER_UUID.to_owned(), value, ..EnvVar::default() });
            }
        }
        PodBundle::new(bundle.uid().clone(), pod, (**bundle.referenced_objects()).clone())
    }
}

fn digest(bundle: &PodBundle) -> PodUid {
    stable_uid(bundle.pod(), "")
}

#[cfg(test)]
mod tests {
    use mesolet_pod::{PodExt, ReferencedObjects};
    use serde_json::json;

    use super::*;

    fn bundle(image: &str, cpu: &str) -> PodBundle {
        let env = json!([{"name": "A", "value": "1"}, {"name": CONTAINER_UUID, "value": "forged"}]);
        let main = json!({"name": "main", "image": image, "env": env, "resources": {"requests": {"cpu": cpu}}});
        let pod =
            json!({"metadata": {"name": "web"}, "spec": {"initContainers": [{"name": "init"}], "containers": [main]}});
        PodBundle::new(PodUid::new("u").unwrap(), serde_json::from_value(pod).unwrap(), ReferencedObjects::default())
    }

    #[test]
    fn every_container_gets_the_executors_container_and_cannot_forge_it() {
        let (mut source, snapshot) = MesosSource::open("c-1".into(), [&bundle("a", "1")]);
        let Update::Upsert(added) = source.add(&bundle("a", "1")) else { panic!("not an upsert") };
        assert_eq!(snapshot, Update::Snapshot(vec![added.clone()]));
        let env: Vec<_> = added.pod().all_containers().map(|container| &container.env).collect();
        let ours = json!({"name": CONTAINER_UUID, "value": "c-1"});
        assert_eq!(json!(env), json!([[ours], [ours, {"name": "A", "value": "1"}]]));
    }

    #[test]
    fn an_update_may_change_the_image_but_neither_grows_a_pod_nor_brings_it_back() {
        let (mut source, _) = MesosSource::open("c-1".into(), [&bundle("a", "1")]);
        assert!(matches!(source.update(&bundle("b", "1")), Ok(Update::Upsert(_))));
        assert_eq!(source.update(&bundle("b", "2")), Err(RefusedUpdate::NotInPlace));
        source.remove(PodUid::new("u").unwrap(), Removal::default());
        assert_eq!(source.update(&bundle("b", "1")), Err(RefusedUpdate::NotRunning));
    }
}

use mesolet_proto::resources::parse_resources;
use serde_json::{from_value, json};

use super::*;

struct Fixture {
    planner: VolumePlanner,
    total: Resources,
    in_use: bool,
    connected: bool,
    refuses_objects: bool,
}

fn resources(text: &str) -> Resources {
    parse_resources(text).unwrap().into()
}

impl Fixture {
    fn new(disk: &str, reclaim: &str) -> Self {
        let class = json!({
            "metadata": {"name": "mesos"}, "provisioner": PROVISIONER,
            "volumeBindingMode": "WaitForFirstConsumer", "reclaimPolicy": reclaim,
        });
        let owner = ReservationOwner { role: "web".into(), principal: Some("p".into()), framework: "f".into() };
        let classes = [("mesos".into(), from_value(class).unwrap())].into();
        let planner = VolumePlanner { owner, classes, ..VolumePlanner::default() };
        Self { planner, total: resources(disk), in_use: false, connected: true, refuses_objects: false }
    }

    fn claim(&mut self, uid: &str, size: &str) -> &mut Claim {
        let metadata = json!({"name": uid, "namespace": "n", "uid": uid, "annotations": {SELECTED_NODE: "node1"}});
        let spec = json!({"storageClassName": "mesos", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
        self.planner
            .claims
            .entry(uid.into())
            .or_insert(from_value(json!({"metadata": metadata, "spec": spec})).unwrap())
    }

    fn release(&mut self, uid: &str, object_deleted: bool) {
        self.planner.claims.remove(uid);
        let volume = self.planner.volumes.get_mut(&format!("pvc-{uid}")).unwrap();
        volume.status = from_value(json!({"phase": "Released"})).unwrap();
        volume.metadata.deletion_timestamp = object_deleted.then(|| from_value(json!("2026-01-02T03:04:05Z")).unwrap());
    }

    /// Executes one plan, as Mesos and the API server would, and names its steps.
    fn step(&mut self) -> Vec<&'static str> {
        let free = self.total.filter(|resource| !self.in_use || resource.persistence_id().is_none());
        let disk =
            AgentDisk { agent: "a".into(), node: "node1".into(), registered_at: 0, total: self.total.clone(), free };
        let abandoned = self.planner.unclaimed().iter().map(ResourceExt::name_any).collect();
        let steps = self.planner.plan(Vec::from_iter(self.connected.then_some(disk)), &abandoned);
        let mut convert = |name, from: Resource, to: Resource| {
            self.total = self.total.checked_sub(&vec![from].into()).unwrap() + Resources::from(vec![to]);
            Some(name)
        };
        let unreserved = |disk: &Resource| Resource { reservations: vec![], ..disk.clone() };
        let plain = |disk: &Resource| Resource { disk: None, ..disk.clone() };
        let mut names = Vec::new();
        for step in steps {
            names.push(match step {
                VolumeStep::Reserve(_, disk, _) => convert("reserve", unreserved(&disk), disk),
                VolumeStep::Create(_, disk, _) => convert("create", plain(&disk), disk),
                VolumeStep::Destroy(_, disk) => convert("destroy", disk.clone(), plain(&disk)),
                VolumeStep::Unreserve(_, disk) => convert("unreserve", disk.clone(), unreserved(&disk)),
                VolumeStep::Publish(..) if self.refuses_objects => Some("refused"),
                VolumeStep::PublishOrphan(object) => {
                    self.planner.volumes.insert(object.name_any(), *object).is_none().then_some("publish orphan")
                }
                VolumeStep::Publish(object, _) => {
                    self.planner.volumes.insert(object.name_any(), *object).is_none().then_some("publish")
                }
                VolumeStep::DeleteObject(it) => self.planner.volumes.remove(&it.name_any()).map(|_| "delete object"),
                VolumeStep::Reselect(it, _) => self.planner.claims.remove(&it.name_any()).map(|_| "reselect"),
            });
        }
        self.planner.prune_published();
        names.into_iter().map(Option::unwrap).collect()
    }

    fn settle(&mut self) -> Vec<&'static str> {
        std::iter::repeat_with(|| self.step()).take_while(|names| !names.is_empty()).take(9).flatten().collect()
    }

    fn restart(&mut self) {
        self.planner.requested_here.clear();
        self.planner.unpublished = from_value(json!(self.planner.unpublished)).unwrap();
    }
}

#[test]
fn a_claim_becomes_a_volume_and_leaves_no_reservation_though_the_scheduler_restarts_at_every_step() {
    let mut fixture = Fixture::new("disk:100", "Delete");
    fixture.claim("a", "10M");
    for name in ["reserve", "create", "publish", "destroy", "unreserve", "delete object"] {
        if name == "destroy" {
            assert_eq!(json!(fixture.planner.volumes["pvc-a"])["spec"]["capacity"]["storage"], "10Mi");
            assert!(!fixture.planner.has_work() && fixture.step().is_empty());
            fixture.release("a", false);
        }
        fixture.restart();
        assert!(fixture.planner.has_work());
        assert_eq!(fixture.step(), [name]);
    }
    assert_eq!(fixture.total, resources("disk:100"));
}

#[test]
fn the_roles_reservation_is_used_first_and_a_claim_that_does_not_fit_is_placed_again() {
    let mut fixture = Fixture::new("disk(web):10;disk:10;disk(db):99", "Delete");
    ["a", "b", "c"].into_iter().for_each(|uid| _ = fixture.claim(uid, "8Mi"));
    assert_eq!(fixture.step(), ["create", "reserve", "reselect"]);
}

#[test]
fn the_roles_reservation_stays_reserved_after_its_volume_is_destroyed() {
    let agent = "disk(web):10;disk:10;disk(db):99";
    let mut fixture = Fixture::new(agent, "Delete");
    ["a", "b", "c"].into_iter().for_each(|uid| _ = fixture.claim(uid, "8Mi"));
    fixture.settle();
    ["a", "b"].into_iter().for_each(|uid| fixture.release(uid, false));
    fixture.settle();
    assert_eq!((fixture.total, fixture.planner.volumes.len()), (resources(agent), 0));
}

#[test]
fn data_stays_while_it_is_in_use_or_its_agent_is_away() {
    let mut fixture = Fixture::new("disk:100", "Delete");
    fixture.claim("a", "1Mi");
    fixture.settle();
    fixture.release("a", false);
    for state in [(true, true), (false, false)] {
        (fixture.in_use, fixture.connected) = state;
        assert_eq!(fixture.settle(), [""; 0]);
    }
}

#[test]
fn retained_data_outlives_its_persistent_volume() {
    let mut fixture = Fixture::new("disk:100", "Retain");
    fixture.claim("a", "1Mi");
    fixture.settle();
    fixture.release("a", false);
    assert_eq!(fixture.settle(), [""; 0]);
    fixture.release("a", true);
    assert_eq!(fixture.settle(), ["delete object"]);
    assert!(fixture.total.iter().any(|resource| resource.persistence_id() == Some("pvc-a")));
}

#[test]
fn a_half_provisioned_volume_of_a_deleted_claim_is_undone_only_by_its_framework() {
    for (steps, undone) in [(1, &["unreserve"][..]), (2, &["destroy", "unreserve"])] {
        let mut fixture = Fixture::new("disk:100", "Retain");
        fixture.claim("a", "1Mi");
        (0..steps).for_each(|_| _ = fixture.step());
        fixture.planner.claims.clear();
        let mut other = Fixture { total: fixture.total.clone(), ..Fixture::new("disk:1", "Delete") };
        other.planner.owner.framework = "another".into();
        assert_eq!(other.settle(), [""; 0]);
        assert_eq!(fixture.settle(), undone);
        assert!(fixture.total == resources("disk:100") && !fixture.planner.has_work());
    }
}

#[test]
fn an_unsupported_claim_is_reported_with_its_reason() {
    let mut fixture = Fixture::new("disk:100", "Delete");
    fixture.claim("a", "1Mi").spec.as_mut().unwrap().access_modes = Some(vec!["ReadWriteMany".into()]);
    for (role, cause) in [("web", "accessModes"), ("*", "--role")] {
        fixture.planner.owner.role = role.into();
        assert!(matches!(&fixture.planner.unsupported_claims()[..], [(_, reason)] if reason.contains(cause)));
        assert!(!fixture.planner.has_work() && fixture.settle().is_empty());
    }
}

#[test]
fn a_volume_whose_object_was_never_written_is_found_also_by_the_next_scheduler_and_once_its_agent_is_back() {
    for (reclaim, restarts, undone) in [
        ("Retain", false, &["destroy", "unreserve"][..]),
        ("Delete", true, &["destroy", "unreserve"]),
        ("Retain", true, &["publish orphan"]),
    ] {
        let mut fixture = Fixture { refuses_objects: true, ..Fixture::new("disk:100", reclaim) };
        fixture.claim("a", "1Mi");
        assert_eq!([(); 3].map(|()| fixture.step()[0]), ["reserve", "create", "refused"]);
        fixture.planner.claims.clear();
        if restarts {
            fixture.restart();
        }
        fixture.connected = false;
        assert_eq!(fixture.settle(), [""; 0]);
        fixture.connected = true;
        assert_eq!(fixture.settle(), undone);
        assert!(!fixture.planner.has_work());
    }
}

#[test]
fn a_published_volume_keeps_its_data_whatever_becomes_of_its_objects() {
    let mut fixture = Fixture::new("disk:100", "Delete");
    fixture.claim("a", "1Mi");
    (0..2).for_each(|_| _ = fixture.step());
    let copy = (fixture.planner.claims.clone(), fixture.planner.unpublished.clone());
    fixture.settle();
    let with_the_volume = fixture.total.clone();
    // Both are deleted by hand, or etcd is restored to before the claim.
    (fixture.planner.claims, fixture.planner.volumes) = Default::default();
    fixture.restart();
    assert_eq!(fixture.settle(), [""; 0]);
    // It is restored to just before the PersistentVolume.
    (fixture.planner.claims, fixture.planner.unpublished) = copy;
    assert_eq!((fixture.settle(), fixture.total), (vec!["publish"], with_the_volume));
}

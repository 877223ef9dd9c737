use mesolet_proto::resources::parse_resources;
use serde_json::{from_value, json};

use super::*;

struct World {
    storage: Storage,
    owner: Owner,
    total: Resources,
    in_use: bool,
    connected: bool,
    refuses_objects: bool,
}

fn resources(text: &str) -> Resources {
    parse_resources(text).unwrap().into()
}

impl World {
    fn new(disk: &str, reclaim: &str) -> Self {
        let class = json!({
            "metadata": {"name": "mesos"}, "provisioner": PROVISIONER,
            "volumeBindingMode": "WaitForFirstConsumer", "reclaimPolicy": reclaim,
        });
        let storage = Storage { classes: [("mesos".into(), from_value(class).unwrap())].into(), ..Storage::default() };
        let owner = Owner { role: "web".into(), principal: Some("p".into()), framework: "f".into() };
        Self { storage, owner, total: resources(disk), in_use: false, connected: true, refuses_objects: false }
    }

    fn claim(&mut self, uid: &str, size: &str) -> &mut Claim {
        let metadata = json!({"name": uid, "namespace": "n", "uid": uid, "annotations": {SELECTED_NODE: "node1"}});
        let spec = json!({"storageClassName": "mesos", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
        self.storage
            .claims
            .entry(uid.into())
            .or_insert(from_value(json!({"metadata": metadata, "spec": spec})).unwrap())
    }

    fn release(&mut self, uid: &str, object_deleted: bool) {
        self.storage.claims.remove(uid);
        let volume = self.storage.volumes.get_mut(&format!("pvc-{uid}")).unwrap();
        volume.status = from_value(json!({"phase": "Released"})).unwrap();
        volume.metadata.deletion_timestamp = object_deleted.then(|| from_value(json!("2026-01-02T03:04:05Z")).unwrap());
    }

    /// Carries out one plan, as Mesos and the API server would.
    fn step(&mut self) -> Vec<&'static str> {
        let free = self.total.filter(|resource| !self.in_use || resource.persistence_id().is_none());
        let disk = Disk { agent: "a".into(), node: "node1".into(), total: self.total.clone(), free };
        let abandoned = self.storage.unwanted().iter().map(ResourceExt::name_any).collect();
        let steps = self.storage.plan(&self.owner, Vec::from_iter(self.connected.then_some(disk)), &abandoned);
        let mut convert = |word, from: Resource, to: Resource| {
            self.total = self.total.checked_sub(&vec![from].into()).unwrap() + Resources::from(vec![to]);
            Some(word)
        };
        let unreserved = |it: &Resource| Resource { reservations: vec![], ..it.clone() };
        let plain = |it: &Resource| Resource { disk: None, ..it.clone() };
        let mut words = Vec::new();
        for step in steps {
            words.push(match step {
                Step::Reserve(_, it, _) => convert("reserve", unreserved(&it), it),
                Step::Create(_, it, _) => convert("create", plain(&it), it),
                Step::Destroy(_, it) => convert("destroy", it.clone(), plain(&it)),
                Step::Unreserve(_, it) => convert("unreserve", it.clone(), unreserved(&it)),
                Step::Publish(..) if self.refuses_objects => Some("refused"),
                Step::Retain(it) => self.storage.volumes.insert(it.name_any(), *it).is_none().then_some("retain"),
                Step::Publish(it, _) => self.storage.volumes.insert(it.name_any(), *it).is_none().then_some("publish"),
                Step::Forget(it) => self.storage.volumes.remove(&it.name_any()).map(|_| "forget"),
                Step::Reselect(it, _) => self.storage.claims.remove(&it.name_any()).map(|_| "reselect"),
                Step::Refuse(..) => None,
            });
        }
        self.storage.forget_published();
        words.into_iter().map(Option::unwrap).collect()
    }

    fn settle(&mut self) -> Vec<&'static str> {
        std::iter::repeat_with(|| self.step()).take_while(|words| !words.is_empty()).take(9).flatten().collect()
    }

    fn restart(&mut self) {
        self.storage.own.clear();
        self.storage.unpublished = from_value(json!(self.storage.unpublished)).unwrap();
    }
}

#[test]
fn a_claim_becomes_a_volume_and_leaves_no_reservation_though_the_scheduler_restarts_at_every_step() {
    let mut world = World::new("disk:100", "Delete");
    world.claim("a", "10M");
    for word in ["reserve", "create", "publish", "destroy", "unreserve", "forget"] {
        if word == "destroy" {
            assert_eq!(json!(world.storage.volumes["pvc-a"])["spec"]["capacity"]["storage"], "10Mi");
            assert!(!world.storage.has_work(&world.owner) && world.step().is_empty());
            world.release("a", false);
        }
        world.restart();
        assert!(world.storage.has_work(&world.owner));
        assert_eq!(world.step(), [word]);
    }
    assert_eq!(world.total, resources("disk:100"));
}

#[test]
fn the_roles_own_reservation_goes_first_and_stays_reserved_and_what_does_not_fit_is_placed_again() {
    let agent = "disk(web):10;disk:10;disk(db):99";
    let mut world = World::new(agent, "Delete");
    ["a", "b", "c"].into_iter().for_each(|uid| _ = world.claim(uid, "8Mi"));
    assert_eq!(world.step(), ["create", "reserve", "reselect"]);
    world.settle();
    ["a", "b"].into_iter().for_each(|uid| world.release(uid, false));
    world.settle();
    assert_eq!((world.total, world.storage.volumes.len()), (resources(agent), 0));
}

#[test]
fn data_stays_while_it_is_in_use_or_its_agent_is_away_and_for_good_if_it_is_retained() {
    let mut world = World::new("disk:100", "Delete");
    world.claim("a", "1Mi");
    world.settle();
    world.release("a", false);
    for state in [(true, true), (false, false)] {
        (world.in_use, world.connected) = state;
        assert_eq!(world.settle(), [""; 0]);
    }

    let mut world = World::new("disk:100", "Retain");
    world.claim("a", "1Mi");
    world.settle();
    world.release("a", false);
    assert_eq!(world.settle(), [""; 0]);
    world.release("a", true);
    assert_eq!(world.settle(), ["forget"]);
    assert!(world.total.iter().any(|resource| resource.persistence_id() == Some("pvc-a")));
}

#[test]
fn what_was_made_for_a_claim_that_is_deleted_half_way_is_undone_but_only_by_its_framework() {
    for (steps, undone) in [(1, &["unreserve"][..]), (2, &["destroy", "unreserve"])] {
        let mut world = World::new("disk:100", "Retain");
        world.claim("a", "1Mi");
        (0..steps).for_each(|_| _ = world.step());
        world.storage.claims.clear();
        let mut other = World { total: world.total.clone(), ..World::new("disk:1", "Delete") };
        other.owner.framework = "another".into();
        assert_eq!(other.settle(), [""; 0]);
        assert_eq!(world.settle(), undone);
        assert!(world.total == resources("disk:100") && !world.storage.has_work(&world.owner));
    }
}

#[test]
fn a_claim_that_cannot_be_served_is_told_why() {
    let mut world = World::new("disk:100", "Delete");
    world.claim("a", "1Mi").spec.as_mut().unwrap().access_modes = Some(vec!["ReadWriteMany".into()]);
    for (role, cause) in [("web", "accessModes"), ("*", "--role")] {
        world.owner.role = role.into();
        assert!(matches!(&world.storage.refusals(&world.owner)[..], [Step::Refuse(_, why)] if why.contains(cause)));
        assert!(!world.storage.has_work(&world.owner) && world.settle().is_empty());
    }
}

#[test]
fn a_volume_whose_object_was_never_written_is_found_also_by_the_next_scheduler_and_once_its_agent_is_back() {
    for (reclaim, restarts, undone) in [
        ("Retain", false, &["destroy", "unreserve"][..]),
        ("Delete", true, &["destroy", "unreserve"]),
        ("Retain", true, &["retain"]),
    ] {
        let mut world = World { refuses_objects: true, ..World::new("disk:100", reclaim) };
        world.claim("a", "1Mi");
        assert_eq!([(); 3].map(|()| world.step()[0]), ["reserve", "create", "refused"]);
        world.storage.claims.clear();
        if restarts {
            world.restart();
        }
        world.connected = false;
        assert_eq!(world.settle(), [""; 0]);
        world.connected = true;
        assert_eq!(world.settle(), undone);
        assert!(!world.storage.has_work(&world.owner));
    }
}

#[test]
fn a_published_volume_keeps_its_data_whatever_becomes_of_its_objects() {
    let mut world = World::new("disk:100", "Delete");
    world.claim("a", "1Mi");
    (0..2).for_each(|_| _ = world.step());
    let copy = (world.storage.claims.clone(), world.storage.unpublished.clone());
    world.settle();
    let with_the_volume = world.total.clone();
    // Both are deleted by hand, or etcd is restored to before the claim.
    (world.storage.claims, world.storage.volumes) = Default::default();
    world.restart();
    assert_eq!(world.settle(), [""; 0]);
    // It is restored to just before the PersistentVolume.
    (world.storage.claims, world.storage.unpublished) = copy;
    assert_eq!((world.settle(), world.total), (vec!["publish"], with_the_volume));
}

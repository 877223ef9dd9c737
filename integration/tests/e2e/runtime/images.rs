//! Pulling and removing images, and the sandbox's own.

use std::sync::Mutex;

use mesolet_integration::{IMAGE, Machine, Registry, on_both_runtimes};
use mesolet_runtime::*;

use super::node::{Node, options};

on_both_runtimes!(
    an_image_is_pulled_with_credentials_and_kept_while_used,
    the_pause_image_comes_back_when_removed,
    the_operator_may_name_the_sandbox_image
);

fn an_image_is_pulled_with_credentials_and_kept_while_used(machine: &Machine) {
    let node = Node::new(machine);
    let runtime = &node.runtime;
    let registry = machine.start_registry();
    let name = registry.push_with("team/app:latest", b"latest");
    let other_tag = registry.push("team/app:other");
    let untagged = name.strip_suffix(":latest").unwrap();
    let auth = RegistryAuth {
        server: registry.address().into(),
        username: Registry::USER.into(),
        password: Registry::PASSWORD.into(),
        ..Default::default()
    };

    node.refusal(runtime.pull_image(&name, None, &|_| {}));
    assert!(node.refusal(runtime.pull_image("localhost:1/absent", None, &|_| {})).contains("connection refused"));
    assert!(node.refusal(runtime.image("../containers/json?")).contains("is not an image name"));
    assert_eq!(node.ok(runtime.image(&name)), None);

    let reports = Mutex::new(Vec::new());
    node.ok(runtime.pull_image(untagged, Some(&auth), &|progress| reports.lock().unwrap().push(progress)));
    let last = reports.into_inner().unwrap().pop().unwrap();
    assert_eq!(last.done, last.total);
    assert_eq!(node.ok(runtime.image(&other_tag)), None);
    let image = node.ok(runtime.image(untagged)).unwrap();
    assert_eq!((&image.tags, image.digests.len(), &image.user), (&vec![name.clone()], 1, &None));
    assert!(image.size.0 > 0 && node.ok(runtime.images()).iter().any(|listed| listed.id == image.id));

    let pod = node.plain_pod("p");
    let spec = ContainerSpec { image_id: image.id.clone(), image: name.clone(), ..node.shell("c", "cat /image") };
    assert_eq!(node.output(&pod, spec), "latest");
    assert!(node.refusal(runtime.remove_image(&image.id)).contains("is used by"));
    node.ok(runtime.remove_sandbox(&pod.id));
    for _ in 0..2 {
        node.ok(runtime.remove_image(&image.id));
    }
    assert_eq!(node.ok(runtime.image(&image.id)), None);
}

fn the_pause_image_comes_back_when_removed(machine: &Machine) {
    let node = Node::new(machine);
    let runtime = &node.runtime;
    let pause = || {
        let is_pause = |image: &Image| image.tags.iter().any(|tag| tag.starts_with("localhost/mesolet-pause:"));
        node.ok(runtime.images()).into_iter().find(is_pause)
    };
    for _ in 0..2 {
        assert_eq!(pause(), None);
        // Two processes find it missing at once.
        let other = Node::new(machine);
        let [a, b] = ["a", "b"].map(|name| SandboxSpec { host_network: true, ..node.sandbox_spec(name) });
        let (a, b) = node.ok(futures::future::try_join(runtime.run_sandbox(&a), other.runtime.run_sandbox(&b)));
        let image = node.ok(runtime.image(&pause().unwrap().id)).unwrap();
        assert_eq!(image.user, Some(User::Id(65535)));
        node.refusal(runtime.remove_image(&image.id));
        node.ok(runtime.remove_sandbox(&a.id));
        node.ok(runtime.remove_sandbox(&b.id));
        node.ok(runtime.remove_image(&image.id));
    }

    let infra = Some("localhost:1/absent".into());
    let node = Node::with(machine, &Options { pod_infra_container_image: infra, ..options(machine) });
    let refusal = node.refusal(node.runtime.run_sandbox(&node.sandbox_spec("c")));
    assert!(refusal.contains("--pod-infra-container-image localhost:1/absent"), "{refusal}");
    machine.assert_clean();
}

fn the_operator_may_name_the_sandbox_image(machine: &Machine) {
    const INFRA: &str = "localhost/infra:test";
    let node = Node::new(machine);
    node.ok(node.runtime.remove_sandbox(&node.plain_pod("first").id));
    // The built-in image is the only one at hand that runs until stopped, so it is renamed.
    let tags = || node.ok(node.runtime.images()).into_iter().flat_map(|image| image.tags).filter(|tag| tag != IMAGE);
    let old: Vec<_> = tags().collect();
    let images = || match machine.runtime() {
        mesolet_integration::Runtime::Docker => {
            let mut docker = machine.command("docker");
            docker.arg("image");
            docker
        }
        mesolet_integration::Runtime::Cri => machine.ctr(&["images"]),
    };
    machine.output(images().args(["tag", &old[0], INFRA])).success();
    machine.output(images().arg("rm").args(&old)).success();
    mesolet_integration::wait_for("the new name alone", || tags().eq([INFRA]));

    let other = Node::with(machine, &Options { pod_infra_container_image: Some(INFRA.into()), ..options(machine) });
    other.plain_pod("second");
    assert!(!tags().any(|tag| tag.contains("mesolet-pause")));
}

#[test]
fn containerds_own_sandbox_image_is_left_as_it_is() {
    const CONFIGURED: &str = "localhost:1/pause:test";
    let machine = Machine::start(mesolet_integration::Runtime::Cri);
    let node = Node::new(&machine);
    machine.output(machine.ctr(&["images", "tag", IMAGE, CONFIGURED])).success();
    let own = mesolet_integration::wait_for("CRI to see the image", || node.ok(node.runtime.image(CONFIGURED)));
    // Its shell exits at once, which does not matter here.
    let _ = node.wait(node.runtime.run_sandbox(&node.sandbox_spec("p")));
    assert_eq!(node.ok(node.runtime.image(CONFIGURED)).unwrap().id, own.id);
    assert_eq!(node.ok(node.runtime.images()).len(), 1);
}

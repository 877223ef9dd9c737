//! Pulling and removing images, including the sandbox image.

use std::sync::Mutex;

use mesolet_integration::{IMAGE, Machine, Registry, on_both_runtimes};
use mesolet_runtime::*;

use super::driver::{Driver, options};

on_both_runtimes!(
    an_image_is_pulled_with_credentials_and_kept_while_used,
    the_pause_image_comes_back_when_removed,
    the_operator_may_name_the_sandbox_image
);

fn an_image_is_pulled_with_credentials_and_kept_while_used(machine: &Machine) {
    let driver = Driver::new(machine);
    let runtime = &driver.runtime;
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

    machine.check("a pull without credentials fails", || {
        driver.error_message(runtime.pull_image(&name, None, &|_| {}));
    });
    machine.check("a failed pull has the runtime's cause", || {
        assert!(
            driver
                .error_message(runtime.pull_image("localhost:1/absent", None, &|_| {}))
                .contains("connection refused")
        );
    });
    machine.check("a name that is not an image's is refused", || {
        assert!(driver.error_message(runtime.image("../containers/json?")).contains("is not an image name"));
    });
    machine.step("a pull with credentials reports progress, and gets only one tag");
    assert_eq!(driver.ok(runtime.image(&name)), None);

    let reports = Mutex::new(Vec::new());
    driver.ok(runtime.pull_image(untagged, Some(&auth), &|progress| reports.lock().unwrap().push(progress)));
    let last = reports.into_inner().unwrap().pop().unwrap();
    assert_eq!(last.done, last.total);
    assert_eq!(driver.ok(runtime.image(&other_tag)), None);
    let image = driver.ok(runtime.image(untagged)).unwrap();
    assert_eq!((&image.tags, image.digests.len(), &image.user), (&vec![name.clone()], 1, &None));
    assert!(image.size.0 > 0 && driver.ok(runtime.images()).iter().any(|listed| listed.id == image.id));

    machine.step("an image cannot be removed while a container uses it");
    let pod = driver.host_network_pod("p");
    let spec = ContainerSpec { image_id: image.id.clone(), image: name.clone(), ..driver.shell("c", "cat /image") };
    assert_eq!(driver.output(&pod, spec), "latest");
    assert!(driver.error_message(runtime.remove_image(&image.id)).contains("is used by"));
    driver.ok(runtime.remove_sandbox(&pod.id));
    for _ in 0..2 {
        driver.ok(runtime.remove_image(&image.id));
    }
    assert_eq!(driver.ok(runtime.image(&image.id)), None);
}

fn the_pause_image_comes_back_when_removed(machine: &Machine) {
    let driver = Driver::new(machine);
    let runtime = &driver.runtime;
    let pause = || {
        let is_pause = |image: &Image| image.tags.iter().any(|tag| tag.starts_with("localhost/mesolet-pause:"));
        driver.ok(runtime.images()).into_iter().find(is_pause)
    };
    for _ in 0..2 {
        assert_eq!(pause(), None);
        // Two clients find the image missing at once.
        let other = Driver::new(machine);
        let [a, b] = ["a", "b"].map(|name| SandboxSpec { host_network: true, ..driver.sandbox_spec(name) });
        let (a, b) = driver.ok(futures::future::try_join(runtime.run_sandbox(&a), other.runtime.run_sandbox(&b)));
        let image = driver.ok(runtime.image(&pause().unwrap().id)).unwrap();
        assert_eq!(image.user, Some(User::Id(65535)));
        driver.error_message(runtime.remove_image(&image.id));
        driver.ok(runtime.remove_sandbox(&a.id));
        driver.ok(runtime.remove_sandbox(&b.id));
        driver.ok(runtime.remove_image(&image.id));
    }

    let infra = Some("localhost:1/absent".into());
    let driver = Driver::with(machine, &RuntimeOptions { pod_infra_container_image: infra, ..options(machine) });
    let refusal = driver.error_message(driver.runtime.run_sandbox(&driver.sandbox_spec("c")));
    assert!(refusal.contains("--pod-infra-container-image localhost:1/absent"), "{refusal}");
    machine.assert_clean();
}

fn the_operator_may_name_the_sandbox_image(machine: &Machine) {
    const INFRA: &str = "localhost/infra:test";
    let driver = Driver::new(machine);
    driver.ok(driver.runtime.remove_sandbox(&driver.host_network_pod("first").id));
    // The built-in image is the only one at hand that runs until stopped, so it is renamed.
    let tags =
        || driver.ok(driver.runtime.images()).into_iter().flat_map(|image| image.tags).filter(|tag| tag != IMAGE);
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

    let other =
        Driver::with(machine, &RuntimeOptions { pod_infra_container_image: Some(INFRA.into()), ..options(machine) });
    other.host_network_pod("second");
    assert!(!tags().any(|tag| tag.contains("mesolet-pause")));
}

#[test]
fn containerds_own_sandbox_image_is_left_as_it_is() {
    const CONFIGURED: &str = "localhost:1/pause:test";
    let machine = Machine::start(mesolet_integration::Runtime::Cri);
    let driver = Driver::new(&machine);
    machine.output(machine.ctr(&["images", "tag", IMAGE, CONFIGURED])).success();
    let own = mesolet_integration::wait_for("CRI to see the image", || driver.ok(driver.runtime.image(CONFIGURED)));
    // Its shell exits at once, which does not matter here.
    let _ = driver.wait(driver.runtime.run_sandbox(&driver.sandbox_spec("p")));
    assert_eq!(driver.ok(driver.runtime.image(CONFIGURED)).unwrap().id, own.id);
    assert_eq!(driver.ok(driver.runtime.images()).len(), 1);
}

//! Pulling from a real registry that requires a password, and image garbage collection.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use mesolet_integration::{IMAGE, Kubelet, Machine, Registry, Runtime, Signal, on_both_runtimes, pod, wait_for};
use serde_json::{Value, json};

on_both_runtimes!(
    a_missing_image_gives_upstreams_reason,
    credentials_come_from_a_secret_a_config_file_or_a_helper,
    a_private_image_on_the_node_needs_credentials_that_can_pull_it,
    pods_share_a_pull_and_only_always_follows_a_moved_tag,
    garbage_collection_removes_only_unused_images_that_the_kubelet_pulled,
);

const WAITING: &str = "/containerStatuses/0/state/waiting/reason";

/// A pod that exits with the contents of `/image` as its termination message.
fn reporting_image(image: &str, policy: &str) -> Value {
    let main = json!({"image": image, "imagePullPolicy": policy, "sh": "cat /image >/dev/termination-log"});
    json!({"restartPolicy": "Never", "containers": [main]})
}

#[track_caller]
fn assert_reports(kubelet: &Kubelet, name: &str, contents: &str) {
    kubelet.wait_for_status(name, "/containerStatuses/0/state/terminated/message", contents);
}

fn images(machine: &Machine) -> String {
    match machine.runtime() {
        Runtime::Docker => {
            machine.output(machine.command("docker").args(["images", "--format={{.Repository}}:{{.Tag}}"]))
        }
        Runtime::Cri => machine.output(machine.ctr(&["images", "list", "--quiet"])),
    }
    .success()
    .stdout
}

fn a_missing_image_gives_upstreams_reason(machine: &Machine) {
    let kubelet = machine.start_kubelet(&[]);
    kubelet.add("invalid", reporting_image("localhost:1/UPPER::case", "IfNotPresent"));
    kubelet.add("never", reporting_image("localhost:1/absent:1", "Never"));
    kubelet.add("absent", reporting_image("localhost:1/absent:1", "IfNotPresent"));
    kubelet.add("present", reporting_image(IMAGE, "Never"));

    machine.check("a malformed name gives InvalidImageName", || {
        kubelet.wait_for_status("invalid", WAITING, "InvalidImageName");
        kubelet.wait_for_event("invalid", "Warning InspectFailed: Failed to apply default image tag");
    });
    machine.check("the policy Never gives ErrImageNeverPull", || {
        kubelet.wait_for_status("never", WAITING, "ErrImageNeverPull");
        kubelet.wait_for_event("never", "\"localhost:1/absent:1\" is not present with pull policy of Never");
    });
    machine.check("a failed pull gives the runtime's cause, and backs off", || {
        kubelet.wait_for_event("absent", "Normal Pulling: Pulling image \"localhost:1/absent:1\"");
        let failure =
            kubelet.wait_for_event("absent", "Warning Failed: Failed to pull image \"localhost:1/absent:1\": ");
        assert!(failure.contains("localhost:1/v2/"), "the runtime's cause is lost: {failure}");
        kubelet.wait_for_status("absent", WAITING, "ImagePullBackOff");
    });
    machine.check("an image that is present is not pulled", || {
        kubelet
            .wait_for_event("present", &format!("Normal Pulled: Container image {IMAGE:?} already present on machine"));
    });
}

fn credentials_come_from_a_secret_a_config_file_or_a_helper(machine: &Machine) {
    let registry = machine.start_registry();
    let image = registry.push("team/app:1");
    let answer = json!({"Username": Registry::USER, "Secret": Registry::PASSWORD});
    let script = format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {}' ] && echo '{answer}'\n", registry.address());
    let helper = machine.write("bin/docker-credential-test", script);
    fs::set_permissions(&helper, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", helper.parent().unwrap().display());
    let kubelet = machine.start_kubelet_with(|command| _ = command.env("PATH", path));

    let add_with_secrets = |name: &str, secrets: &[(&str, Option<String>)]| {
        let mut spec = reporting_image(&image, "Always");
        spec["imagePullSecrets"] = secrets.iter().map(|(name, _)| json!({"name": name})).collect();
        let mut manifest = pod(name, spec).to_string();
        for (name, config) in secrets.iter().filter(|(_, config)| config.is_some()) {
            let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name},
                "type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": config}});
            manifest += &format!("\n---\n{secret}");
        }
        kubelet.write(name, &manifest);
    };
    let wrong = json!({"auths": {registry.address(): {"username": Registry::USER, "password": "wrong"}}});
    let by_helper = json!({"credHelpers": {registry.address(): "test"}}).to_string();
    machine.check("each of a pod's pull secrets is tried, and a missing one is named", || {
        add_with_secrets(
            "secret",
            &[("lost", None), ("wrong", Some(wrong.to_string())), ("right", Some(registry.docker_config()))],
        );
        assert_reports(&kubelet, "secret", "team/app:1");
        kubelet.wait_for_event(
            "secret",
            "Warning FailedToRetrieveImagePullSecret: Unable to retrieve some image pull secrets (lost)",
        );
        kubelet.wait_for_event("secret", &format!("Normal Pulled: Successfully pulled image {image:?} in "));
    });

    machine.check("a pod gets neither another pod's credentials nor a helper that a Secret names", || {
        add_with_secrets("other", &[("helper", Some(by_helper.clone()))]);
        kubelet.wait_for_event("other", "Failed to pull image");
    });

    machine.check("the node's Docker config and its credential helper are used", || {
        for (name, config) in [("file", registry.docker_config()), ("helper", by_helper)] {
            machine.write("home/.docker/config.json", config);
            kubelet.add(name, reporting_image(&image, "Always"));
            assert_reports(&kubelet, name, "team/app:1");
        }
    });
    machine.check("the password is not logged", || {
        assert!(!kubelet.process().stderr().contains(Registry::PASSWORD));
    });
}

fn a_private_image_on_the_node_needs_credentials_that_can_pull_it(machine: &Machine) {
    const RECORDS: &str = "/var/lib/kubelet/image-pulls.json";
    let registry = machine.start_registry();
    let image = registry.push_with("team/app:1", b"private");
    let add_owner = |kubelet: &Kubelet, name: &str, mut spec: Value| {
        spec["imagePullSecrets"] = json!([{"name": name}]);
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name},
            "type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": registry.docker_config()}});
        kubelet.write(name, &format!("{}\n---\n{secret}", pod(name, spec)));
    };
    let assert_refused = |kubelet: &Kubelet, name: &str, image: &str, policy: &str| {
        kubelet.add(name, reporting_image(image, policy));
        kubelet.wait_for_event(name, if policy == "Never" { "ErrImageNeverPull" } else { "Error: ErrImagePull" });
        kubelet.remove(name);
    };
    let kubelet = machine.start_kubelet(&[]);
    add_owner(&kubelet, "owner", json!({"containers": [{"image": image, "imagePullPolicy": "IfNotPresent"}]}));
    let status = kubelet.wait_for_status("owner", "/phase", "Running")["status"]["containerStatuses"][0].take();
    machine.check("a pod with no credentials cannot use the image by its tag", || {
        assert_refused(&kubelet, "by-tag", &image, "IfNotPresent");
    });
    machine.check("a pod with no credentials cannot use the image by its ID", || {
        assert_refused(&kubelet, "by-id", status["imageID"].as_str().unwrap(), "Never");
    });
    machine.check("the record of pulls holds no credentials", || {
        let stored = fs::read_to_string(RECORDS).unwrap();
        assert!(!stored.contains(Registry::PASSWORD) && !stored.contains(Registry::USER), "{stored}");
    });

    machine.step("the kubelet restarts");
    drop(kubelet);
    let other = "localhost/other:1";
    let digest = match machine.runtime() {
        Runtime::Docker => {
            machine.output(machine.command("docker").args(["tag", &image, other])).success();
            machine
                .output(machine.command("docker").args(["inspect", "--format={{index .RepoDigests 0}}", &image]))
                .stdout
        }
        Runtime::Cri => {
            machine.output(machine.ctr(&["images", "tag", &image, other])).success();
            images(machine).lines().find(|name| name.contains("team/app@")).unwrap().to_owned()
        }
    };
    let kubelet = machine.start_kubelet(&[]);
    machine.check("a pod with no credentials cannot use the image by its digest", || {
        assert_refused(&kubelet, "by-digest", digest.trim(), "IfNotPresent");
    });
    machine.check("a pod with no credentials cannot use the image by another tag", || {
        assert_refused(&kubelet, "by-other-tag", other, "Never");
    });
    machine.check("a pod with the same credentials can use the image", || {
        add_owner(&kubelet, "same-secret", reporting_image(digest.trim(), "Never"));
        assert_reports(&kubelet, "same-secret", "private");
        add_owner(&kubelet, "always", reporting_image(digest.trim(), "Always"));
        assert_reports(&kubelet, "always", "private");
    });

    machine.step("the records are missing, as after an upgrade");
    // mesolet 0.1.0 kept no such records. Its pods restart with no registry, and others must show their credentials.
    drop(kubelet);
    fs::remove_file(RECORDS).unwrap();
    let kubelet = machine.start_kubelet(&[]);
    registry.process().signal(Signal::SIGSTOP);
    machine.kill(&machine.wait_for_container("owner-node1", "main"));
    kubelet.wait_for_status("owner", "/containerStatuses/0/restartCount", 1);
    registry.process().signal(Signal::SIGCONT);
    assert_refused(&kubelet, "after-upgrade", &image, "IfNotPresent");

    machine.step("the node's credentials open the image to all pods");
    // Once the node's own credentials have pulled an image, any pod may use it.
    let config = machine.write("home/.docker/config.json", registry.docker_config());
    kubelet.add("node", reporting_image(&image, "IfNotPresent"));
    assert_reports(&kubelet, "node", "private");
    fs::remove_file(config).unwrap();
    kubelet.add("anyone", reporting_image(&image, "Never"));
    assert_reports(&kubelet, "anyone", "private");
}

fn pods_share_a_pull_and_only_always_follows_a_moved_tag(machine: &Machine) {
    let registry = machine.start_registry();
    let image = registry.push_with("app:1", b"first");
    machine.write("home/.docker/config.json", registry.docker_config());
    let kubelet = machine.start_kubelet(&["--max-parallel-image-pulls=1", "--registry-qps=1", "--registry-burst=1"]);
    let lookups = || {
        let log = registry.process().stdout();
        log.lines().filter(|line| !line.contains("\"PUT ") && line.contains("/manifests/1 HTTP/1.1\" 200")).count()
    };

    machine.step("pods share one pull, which delays no other pod");
    registry.process().signal(Signal::SIGSTOP);
    let names = ["one", "two", "removed"];
    names.iter().for_each(|name| kubelet.add(name, reporting_image(&image, "Always")));
    names.iter().for_each(|name| _ = kubelet.wait_for_event(name, "Pulling"));
    kubelet.add("unhindered", json!({"containers": [{}]}));
    kubelet.wait_for_status("unhindered", "/phase", "Running");
    kubelet.remove("removed");
    registry.process().signal(Signal::SIGCONT);
    names[..2].iter().for_each(|name| assert_reports(&kubelet, name, "first"));
    assert_eq!(lookups(), 1, "{}", registry.process().stdout());

    machine.step("only the policy Always follows a moved tag");
    registry.push_with("app:1", b"second");
    kubelet.add("cached", reporting_image(&image, "IfNotPresent"));
    assert_reports(&kubelet, "cached", "first");
    kubelet.add("fresh", reporting_image(&image, "Always"));
    assert_reports(&kubelet, "fresh", "second");
}

fn garbage_collection_removes_only_unused_images_that_the_kubelet_pulled(machine: &Machine) {
    let registry = machine.start_registry();
    let [unused, running, theirs] = ["unused:1", "running:1", "theirs:1"].map(|name| registry.push(name));
    machine.write("home/.docker/config.json", registry.docker_config());
    let user = format!("--user={}:{}", Registry::USER, Registry::PASSWORD);
    match machine.runtime() {
        Runtime::Docker => machine.output(machine.command("docker").args(["pull", &theirs])),
        Runtime::Cri => machine.output(machine.ctr(&["images", "pull", "--plain-http", &user, &theirs])),
    }
    .success();

    let kubelet = machine.start_kubelet(&[]);
    kubelet.add("running", json!({"containers": [{"image": running}]}));
    for (name, image) in [("theirs", &theirs), ("unused", &unused)] {
        kubelet.add(name, reporting_image(image, "Always"));
        assert_reports(&kubelet, name, &format!("{name}:1"));
        kubelet.remove(name);
    }
    kubelet.wait_for_status("running", "/phase", "Running");
    assert!(images(machine).contains(&unused));
    drop(kubelet);

    let eager = ["--image-gc-high-threshold=0", "--minimum-image-ttl-duration=0s", "--sync-frequency=200ms"];
    let kubelet = machine.start_kubelet(&eager);
    wait_for("the unused image to go", || !images(machine).contains(&unused));
    assert!(images(machine).contains(&running));
    kubelet.remove("running");
    wait_for("the image of the removed pod to go", || !images(machine).contains(&running));
    let left = images(machine);
    assert!(left.contains(&theirs) && left.contains(IMAGE), "{left}");
}

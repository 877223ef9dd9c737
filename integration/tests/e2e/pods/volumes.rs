//! Each kind of volume, and each way to mount one.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use mesolet_integration::{Machine, on_both_runtimes, pod, wait_for};
use nix::mount::{MsFlags, mount};
use serde_json::{Value, json};

use super::fixture::{KubeletFixture, object};

on_both_runtimes!(
    volumes_that_the_kubelet_writes_match_upstream,
    mounts_in_and_from_a_projected_volume_outlast_its_changes,
    a_sub_path_stays_inside_its_volume,
    host_paths_are_checked_and_mounts_propagate_as_asked,
);

fn at(name: &str, path: &str) -> Value {
    json!({"name": name, "mountPath": path})
}

fn volumes_that_the_kubelet_writes_match_upstream(machine: &Machine) {
    let kubelet = KubeletFixture::start(machine, &[]);
    let labels = json!({"path": "pod/labels", "fieldRef": {"fieldPath": "metadata.labels"}});
    let mut manifest = pod(
        "p",
        json!({
            "securityContext": {"runAsUser": 1000, "fsGroup": 2000},
            "volumes": [
                {"name": "disk", "emptyDir": {}},
                {"name": "memory", "emptyDir": {"medium": "Memory", "sizeLimit": "2Mi"}},
                {"name": "map", "configMap": {"name": "c"}},
                {"name": "secret", "secret": {"secretName": "s", "defaultMode": 0o400}},
                {"name": "down", "downwardAPI": {"items": [labels]}},
                {"name": "all", "projected": {"sources": [
                    {"configMap": {"name": "c", "items": [{"key": "a", "path": "run", "mode": 0o755}]}},
                    {"secret": {"name": "late", "optional": true}},
                ]}},
                {"name": "unmounted", "configMap": {"name": "absent"}},
            ],
            "containers": [{"volumeMounts": [
                at("disk", "/map/inner"), at("disk", "/disk"), at("memory", "/memory"), at("map", "/map"),
                at("secret", "/secret"), at("down", "/down"), at("all", "/all"),
                {"name": "map", "mountPath": "/etc/single", "subPath": "a"},
                {"name": "disk", "mountPath": "/look", "readOnly": true},
            ]}],
        }),
    );
    manifest["metadata"]["labels"] = json!({"z": "last", "a": "first"});
    let secret = object("Secret", "s", json!({"k": "hidden"}));
    let map = |value: &str, extra: &str| object("ConfigMap", "c", json!({"a": value, "b": value, extra: ""}));
    kubelet.run_with(manifest.clone(), &[map("old", "removed"), secret.clone()]);
    let keyless = json!({"name": "c", "items": [{"key": "absent", "path": "p"}]});
    let keyless =
        json!({"volumes": [{"name": "v", "configMap": keyless}], "containers": [{"volumeMounts": [at("v", "/v")]}]});
    kubelet.run_with(pod("keyless", keyless), &[map("old", "removed")]);

    let exec = |script| kubelet.exec("p", "main", script);
    machine.check("files have their modes and the fsGroup", || {
        assert_eq!(
            exec("touch /disk/f; stat -L -c '%n %a %g' /disk /disk/f /memory /secret /secret/k /map/a /all/run"),
            "/disk 2777 2000\n/disk/f 644 2000\n/memory 3777 2000\n/secret 3777 2000\n/secret/k 440 2000\n\
             /map/a 644 2000\n/all/run 755 2000"
        );
    });
    machine.check("volumes have their contents, and secrets are in memory", || {
        assert_eq!(
            exec(
                "touch /disk/f; echo $(cat /secret/k; echo; readlink /secret/k; stat -f -c %T /secret; ls /map/inner; cat /down/pod/labels)"
            ),
            r#"hidden ..data/k tmpfs f a="first" z="last""#
        );
    });
    machine.check("read-only volumes and size limits are enforced", || {
        let refusals =
            exec("touch /map/f /secret/f /down/f /all/f /look/f; dd if=/dev/zero of=/memory/f bs=1M count=3");
        assert!(refusals.matches("Read-only").count() == 5 && refusals.contains("No space left"), "{refusals}");
    });

    // An update writes a new directory and moves the link `..data`, so a reader sees all the files change at once.
    let pod_dir = Path::new("/var/lib/kubelet/pods").join(kubelet.uid("p"));
    machine.check("volumes follow their objects, with no restart", || {
        let data = pod_dir.join("volumes/kubernetes.io~configmap/map/..data");
        let first = fs::read_link(&data).unwrap();
        manifest["metadata"]["labels"] = json!({"b": "new"});
        kubelet.run_with(manifest, &[map("new", "added"), secret, object("Secret", "late", json!({"came": "late"}))]);
        let show = "echo $(ls /map) $(cat /map/a /map/b /etc/single /all/run /all/came /down/pod/labels)";
        wait_for("the volumes to change", || {
            Some(exec(show)).filter(|shown| shown != r#"a added b inner newnewoldnewlateb="new""#).map_or(Ok(()), Err)
        });
        assert_ne!(fs::read_link(&data).unwrap(), first);
        kubelet.expect_container("p", "main", json!({"restartCount": 0}));
    });

    machine.check("a missing key is an event", || {
        kubelet.wait_for_event("keyless", "volume \"v\" : configmap references non-existent config key: absent");
    });
    machine.step("the volumes go with their pod");
    kubelet.remove("p");
    assert!(!pod_dir.exists());
}

fn mounts_in_and_from_a_projected_volume_outlast_its_changes(machine: &Machine) {
    let item = |path: &str| json!({"key": "k", "path": path});
    let part = |name: &str, part: &str, path: &str| json!({"name": name, "subPath": part, "mountPath": path});
    let manifest = pod(
        "p",
        json!({
            "volumes": [
                {"name": "outer", "projected": {"sources": [{"configMap": {"name": "c", "items": [item("sub/k"), item("top")]}}]}},
                {"name": "inner", "secret": {"secretName": "s"}},
                {"name": "last", "configMap": {"name": "last"}},
            ],
            "containers": [{"volumeMounts": [
                at("outer", "/v"), part("inner", "k", "/v/sub/file"), at("inner", "/v/sub/dir"), part("inner", "k", "/v/top"),
                part("outer", "sub", "/part"), at("last", "/last"),
            ]}],
        }),
    );
    let kubelet = KubeletFixture::start(machine, &[]);
    // Volumes are refreshed in order, so a change of the last shows that the others have had their turn.
    for (outer, last) in [("old", "1"), ("old", "2"), ("new", "3"), ("newer", "4")] {
        let objects = [("ConfigMap", "c", outer), ("Secret", "s", "inner"), ("ConfigMap", "last", last)];
        kubelet.run_with(manifest.clone(), &objects.map(|(kind, name, text)| object(kind, name, json!({"k": text}))));
        wait_for("the refresh", || kubelet.exec("p", "main", "cat /last/k") == last);
        let shown = kubelet.exec(
            "p",
            "main",
            "for f in /v/sub/k /v/sub/file /v/sub/dir/k /v/top /part/k; do cat $f; echo; done",
        );
        assert_eq!(shown, format!("{outer}\ninner\ninner\ninner\nold"));
    }
    kubelet.expect_container("p", "main", json!({"restartCount": 0}));
}

fn a_sub_path_stays_inside_its_volume(machine: &Machine) {
    let outside = machine.write("outside/keep-me", "kept").parent().unwrap().to_owned();
    let kubelet = KubeletFixture::start(machine, &[]);
    let part = |field: &str, path: &str| json!([{"name": "v", "mountPath": "/v", field: path}]);
    let expanded = |name: &str, value: &str| json!({"name": name, "env": [{"name": "DIR", "value": value}], "volumeMounts": part("subPathExpr", "$(DIR)")});
    let prepare =
        format!("cd /v; mkdir real; echo inside >real/f; ln -s real in; ln -s .. up; ln -s {} far", outside.display());
    kubelet.run("p", json!({
        "restartPolicy": "Never",
        "volumes": [{"name": "v", "emptyDir": {}}],
        "initContainers": [{"name": "prepare", "sh": prepare, "volumeMounts": [at("v", "/v")]}],
        "containers": [
            {"name": "inside", "sh": "cat /v/f; stat -c %a /made", "env": [{"name": "DIR", "value": "new"}], "volumeMounts": [
                {"name": "v", "mountPath": "/v", "subPath": "in"},
                {"name": "v", "mountPath": "/made", "subPathExpr": "$(DIR)/deep"},
            ]},
            {"name": "up", "volumeMounts": part("subPath", "up")},
            {"name": "far", "volumeMounts": part("subPath", "far/new")},
            expanded("dots", "../.."), expanded("absolute", outside.to_str().unwrap()), expanded("empty", ""),
        ],
    }));
    machine.check("a subPath follows a link inside the volume, and is created if missing", || {
        assert_eq!(kubelet.output("p", "inside"), "inside\n777");
    });
    machine.check("a subPath that leads out of the volume is refused", || {
        for (container, message) in [
            ("up", "it leads out of the volume"),
            ("far", "it leads out of the volume"),
            ("dots", "must not contain"),
            ("absolute", "must not be an absolute path"),
        ] {
            kubelet.expect_waiting("p", container, "CreateContainerConfigError", message);
        }
    });
    machine.check("a subPathExpr with an empty variable is refused", || {
        kubelet.expect_waiting("p", "empty", "CreateContainerConfigError", "missing value for DIR");
    });

    machine.step("removal touches nothing outside the volume");
    kubelet.remove("p");
    assert_eq!(Vec::from_iter(fs::read_dir(outside).unwrap().map(|entry| entry.unwrap().file_name())), ["keep-me"]);
    assert!(machine.leaks().iter().all(|left| !left.contains("/var/lib/kubelet")), "{:?}", machine.leaks());
}

fn host_paths_are_checked_and_mounts_propagate_as_asked(machine: &Machine) {
    let kubelet = KubeletFixture::start(machine, &["--allow-privileged"]);
    let base = machine.write("host/dir/keep-me", "kept").ancestors().nth(2).unwrap().to_owned();
    let _socket = std::os::unix::net::UnixListener::bind(base.join("socket")).unwrap();
    let host =
        |name: &str, path: &str, kind: &str| json!({"name": name, "hostPath": {"path": base.join(path), "type": kind}});
    let propagated =
        |name: &str, path: &str, how: &str| json!({"name": name, "mountPath": path, "mountPropagation": how});
    kubelet.run("p", json!({
        "securityContext": {"fsGroup": 2000},
        "volumes": [
            host("made", "a/b", "DirectoryOrCreate"), host("file", "file", "FileOrCreate"), host("untyped", "any", ""),
            host("dir", "dir", "Directory"), host("socket", "socket", "Socket"), host("null", "/dev/null", "CharDevice"),
            {"name": "own", "emptyDir": {}},
        ],
        "containers": [
            {"volumeMounts": [
                at("made", "/private"), at("file", "/file"), at("untyped", "/untyped"), at("socket", "/socket"),
                at("null", "/null"), propagated("made", "/follows", "HostToContainer"),
            ]},
            {"name": "mounter", "securityContext": {"privileged": true}, "volumeMounts": [
                at("dir", "/dir"), propagated("made", "/both", "Bidirectional"), propagated("own", "/own", "Bidirectional"),
            ]},
        ],
    }));
    let wrong = [
        host("missing", "missing", "Directory"),
        host("wrong", "dir", "File"),
        host("orphan", "missing/file", "FileOrCreate"),
        host("block", "/dev/null", "BlockDevice"),
    ];
    let names = wrong.each_ref().map(|volume| volume["name"].as_str().unwrap());
    kubelet.run(
        "wrong",
        json!({"volumes": wrong, "containers": [{"volumeMounts": names.map(|name| at(name, &format!("/{name}")))}]}),
    );

    machine.check("each type of hostPath is mounted or created", || {
        assert_eq!(
            kubelet.exec("p", "main", "stat -c '%F %a %g' /private /file /untyped; stat -c %F /socket /null"),
            "directory 755 0\nregular empty file 644 0\ndirectory 755 0\nsocket\ncharacter special file"
        );
    });
    machine.check("mounts propagate as each container asks", || {
        let from_host = base.join("a/b/from-host");
        fs::create_dir(&from_host).unwrap();
        mount(Some(&base.join("dir")), &from_host, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
        let bind = "for to in /both/from-pod /own/from-pod; do mkdir $to && mount --bind /dir $to; done";
        assert_eq!(kubelet.exec("p", "mounter", bind), "");
        assert_eq!(
            fs::metadata(base.join("a/b/from-pod")).unwrap().ino(),
            fs::metadata(base.join("dir")).unwrap().ino()
        );
        assert_eq!(
            kubelet.exec("p", "main", "find /private /follows -type f | sort"),
            "/follows/from-host/keep-me\n/follows/from-pod/keep-me"
        );
    });

    machine.check("a hostPath of the wrong type keeps the pod from starting", || {
        for name in names {
            kubelet
                .wait_for_event("wrong", &format!("Warning FailedMount: MountVolume.SetUp failed for volume {name:?}"));
        }
        kubelet.expect_container("wrong", "main", json!({"state": {"waiting": {"reason": "ContainerCreating"}}}));
        assert!(!base.join("missing").exists());
    });

    machine.step("removal does not follow mounts");
    // Removing the emptyDir must not reach through what was mounted in it.
    kubelet.remove("p");
    assert_eq!(fs::read_to_string(base.join("dir/keep-me")).unwrap(), "kept");
}

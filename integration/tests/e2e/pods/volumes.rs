//! Each kind of volume, and each way to mount one.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use mesolet_integration::{Machine, on_both_runtimes, pod, wait_for};
use nix::mount::{MsFlags, mount};
use serde_json::{Value, json};

use super::site::{Site, object};

on_both_runtimes!(
    written_volumes_have_their_modes_and_change_all_at_once,
    mounts_in_and_from_a_projected_volume_outlast_its_changes,
    a_sub_path_stays_inside_its_volume,
    host_paths_are_checked_and_mounts_propagate_as_asked,
);

fn at(name: &str, path: &str) -> Value {
    json!({"name": name, "mountPath": path})
}

fn written_volumes_have_their_modes_and_change_all_at_once(machine: &Machine) {
    let site = Site::start(machine, &[]);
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
    site.run_with(manifest.clone(), &[map("old", "removed"), secret.clone()]);
    let keyless = json!({"name": "c", "items": [{"key": "absent", "path": "p"}]});
    let keyless =
        json!({"volumes": [{"name": "v", "configMap": keyless}], "containers": [{"volumeMounts": [at("v", "/v")]}]});
    site.run_with(pod("keyless", keyless), &[map("old", "removed")]);

    let exec = |script| site.exec("p", "main", script);
    assert_eq!(
        exec("touch /disk/f; stat -L -c '%n %a %g' /disk /disk/f /memory /secret /secret/k /map/a /all/run"),
        "/disk 2777 2000\n/disk/f 644 2000\n/memory 3777 2000\n/secret 3777 2000\n/secret/k 440 2000\n\
         /map/a 644 2000\n/all/run 755 2000"
    );
    assert_eq!(
        exec(
            "echo $(cat /secret/k; echo; readlink /secret/k; stat -f -c %T /secret; ls /map/inner; cat /down/pod/labels)"
        ),
        r#"hidden ..data/k tmpfs f a="first" z="last""#
    );
    let refusals = exec("touch /map/f /secret/f /down/f /all/f /look/f; dd if=/dev/zero of=/memory/f bs=1M count=3");
    assert!(refusals.matches("Read-only").count() == 5 && refusals.contains("No space left"), "{refusals}");

    // An open directory is one generation, so what a reader finds in it belongs together.
    let pod_dir = Path::new("/var/lib/kubelet/pods").join(site.uid("p"));
    let data = pod_dir.join("volumes/kubernetes.io~configmap/map/..data");
    let first = fs::read_link(&data).unwrap();
    manifest["metadata"]["labels"] = json!({"b": "new"});
    site.run_with(manifest, &[map("new", "added"), secret, object("Secret", "late", json!({"came": "late"}))]);
    let show = "echo $(ls /map) $(cat /map/a /map/b /etc/single /all/run /all/came /down/pod/labels)";
    wait_for("the volumes to change", || {
        Some(exec(show)).filter(|shown| shown != r#"a added b inner newnewoldnewlateb="new""#).map_or(Ok(()), Err)
    });
    assert_ne!(fs::read_link(&data).unwrap(), first);
    site.expect_of("p", "main", json!({"restartCount": 0}));

    site.wait_for_event("keyless", "volume \"v\" : configmap references non-existent config key: absent");
    site.remove("p");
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
    let site = Site::start(machine, &[]);
    // Volumes are refreshed in order, so a change of the last shows that the others have had their turn.
    for (outer, last) in [("old", "1"), ("old", "2"), ("new", "3"), ("newer", "4")] {
        let objects = [("ConfigMap", "c", outer), ("Secret", "s", "inner"), ("ConfigMap", "last", last)];
        site.run_with(manifest.clone(), &objects.map(|(kind, name, text)| object(kind, name, json!({"k": text}))));
        wait_for("the refresh", || site.exec("p", "main", "cat /last/k") == last);
        let shown =
            site.exec("p", "main", "for f in /v/sub/k /v/sub/file /v/sub/dir/k /v/top /part/k; do cat $f; echo; done");
        assert_eq!(shown, format!("{outer}\ninner\ninner\ninner\nold"));
    }
    site.expect_of("p", "main", json!({"restartCount": 0}));
}

fn a_sub_path_stays_inside_its_volume(machine: &Machine) {
    let outside = machine.write("outside/precious", "kept").parent().unwrap().to_owned();
    let site = Site::start(machine, &[]);
    let part = |field: &str, path: &str| json!([{"name": "v", "mountPath": "/v", field: path}]);
    let expanded = |name: &str, value: &str| json!({"name": name, "env": [{"name": "DIR", "value": value}], "volumeMounts": part("subPathExpr", "$(DIR)")});
    let prepare =
        format!("cd /v; mkdir real; echo inside >real/f; ln -s real in; ln -s .. up; ln -s {} far", outside.display());
    site.run("p", json!({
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
    assert_eq!(site.output("p", "inside"), "inside\n777");
    for container in ["up", "far", "dots", "absolute"] {
        site.expect_waiting("p", container, "CreateContainerConfigError", "it leads out of the volume");
    }
    site.expect_waiting("p", "empty", "CreateContainerConfigError", "missing value for DIR");

    site.remove("p");
    assert_eq!(Vec::from_iter(fs::read_dir(outside).unwrap().map(|entry| entry.unwrap().file_name())), ["precious"]);
    assert!(machine.leftovers().iter().all(|left| !left.contains("/var/lib/kubelet")), "{:?}", machine.leftovers());
}

fn host_paths_are_checked_and_mounts_propagate_as_asked(machine: &Machine) {
    let site = Site::start(machine, &["--allow-privileged"]);
    let base = machine.write("host/dir/precious", "kept").ancestors().nth(2).unwrap().to_owned();
    let _socket = std::os::unix::net::UnixListener::bind(base.join("socket")).unwrap();
    let host =
        |name: &str, path: &str, kind: &str| json!({"name": name, "hostPath": {"path": base.join(path), "type": kind}});
    let propagated =
        |name: &str, path: &str, how: &str| json!({"name": name, "mountPath": path, "mountPropagation": how});
    site.run("p", json!({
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
    site.run(
        "wrong",
        json!({"volumes": wrong, "containers": [{"volumeMounts": names.map(|name| at(name, &format!("/{name}")))}]}),
    );

    assert_eq!(
        site.exec("p", "main", "stat -c '%F %a %g' /private /file /untyped; stat -c %F /socket /null"),
        "directory 755 0\nregular empty file 644 0\ndirectory 755 0\nsocket\ncharacter special file"
    );
    let from_host = base.join("a/b/from-host");
    fs::create_dir(&from_host).unwrap();
    mount(Some(&base.join("dir")), &from_host, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    let bind = "for to in /both/from-pod /own/from-pod; do mkdir $to && mount --bind /dir $to; done";
    assert_eq!(site.exec("p", "mounter", bind), "");
    assert_eq!(fs::metadata(base.join("a/b/from-pod")).unwrap().ino(), fs::metadata(base.join("dir")).unwrap().ino());
    assert_eq!(
        site.exec("p", "main", "find /private /follows -type f | sort"),
        "/follows/from-host/precious\n/follows/from-pod/precious"
    );

    for name in names {
        site.wait_for_event("wrong", &format!("Warning FailedMount: MountVolume.SetUp failed for volume {name:?}"));
    }
    site.expect_of("wrong", "main", json!({"state": {"waiting": {"reason": "ContainerCreating"}}}));
    assert!(!base.join("missing").exists());

    // Removing the emptyDir must not reach through what was mounted in it.
    site.remove("p");
    assert_eq!(fs::read_to_string(base.join("dir/precious")).unwrap(), "kept");
}

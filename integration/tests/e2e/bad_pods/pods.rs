//! The badly behaved pods. The container `main` of each adds lines to `/tmp/progress`, of which the last is `done`, and
//! then idles.

use std::path::Path;

use serde_json::{Value, json};

use super::limits::PROCESS_IDS;

#[derive(Clone, Copy)]
pub(super) struct Size {
    pub(super) thousands_deep: u32,
    pub(super) thousands_of_files: u32,
    pub(super) line_mib: u32,
    pub(super) flood_mib: u32,
    pub(super) short_lines: u32,
}

/// Pods that go on misbehaving until they are deleted come first. `outside` is a directory of the host.
pub(super) fn all(size: Size, outside: &Path) -> Vec<(&'static str, Value)> {
    let Size { thousands_deep, thousands_of_files, line_mib, flood_mib, short_lines } = size;
    // The tree is deeper than PATH_MAX allows, so it grows by being moved to the bottom of a new chain.
    let deep = format!(
        "chain=$(yes d | head -n 999 | tr '\\n' /); mkdir tree
        for n in $(seq {thousands_deep}); do mkdir -p new/$chain; mv tree new/$chain; mv new tree; step; done"
    );
    let files = format!("for n in $(seq {thousands_of_files}); do seq 1000 | sed s/^/$n-/ | xargs touch; step; done");
    let line = format!("for n in $(seq {line_mib}); do dd if=/dev/zero bs=1M count=1 2>/dev/null; step; done");
    let flood = format!(
        "seq {short_lines} >&2; yes $(printf %0999d 0) | head -c 1048576 >/tmp/lines
        for n in $(seq {flood_mib}); do cat /tmp/lines; step; done"
    );
    let forks = format!("sh -c 'for n in $(seq {}); do sleep 1800 & done' 2>/tmp/refusal || true", PROCESS_IDS + 100);
    vec![
        ("probes", endless_answers()),
        ("forks", json!({"containers": [{"sh": script(&forks)}]})),
        ("odd-files", odd_files(outside)),
        ("deep", with_volume(&deep)),
        ("line", json!({"containers": [{"sh": script(&line)}]})),
        ("flood", json!({"containers": [{"sh": script(&flood)}]})),
        ("files", with_volume(&files)),
    ]
}

fn script(work: &str) -> String {
    format!("set -e; step() {{ echo ${{1:-.}} >>/tmp/progress; }}\n{work}\nstep done; exec sleep 1800")
}

/// `work` runs in a volume that has a limit, and so is measured.
fn with_volume(work: &str) -> Value {
    let mounts = [json!({"name": "data", "mountPath": "/data"})];
    json!({
        "securityContext": {"fsGroup": 2000},
        "containers": [{"sh": script(work), "workingDir": "/data", "volumeMounts": mounts}],
        "volumes": [{"name": "data", "emptyDir": {"sizeLimit": "50Gi"}}],
    })
}

/// Links that loop and lead out; and pipes, a socket and such links where the kubelet expects a file or a directory.
fn odd_files(outside: &Path) -> Value {
    let make_files = format!(
        "set -e; cd /data; ln -s self self; ln -s a b; ln -s b a; ln -s . here; ln -s / root; ln -s {0} out
        ln -s {0}/file file; ln -s ../../../../../../../.. up; mkfifo pipe message
        ln -s /data/socket /dev/log; syslogd -n -O /dev/null & until [ -S socket ]; do sleep 0.05; done",
        outside.display()
    );
    let mut pod = with_volume("[ -p /pipe ]; [ -S socket ]");
    let main = &mut pod["containers"][0];
    let whole = main["volumeMounts"][0].clone();
    main["volumeMounts"] = json!([whole, {"name": "data", "mountPath": "/pipe", "subPath": "pipe"}]);
    main["terminationMessagePath"] = json!("/data/message");
    // These never start.
    for path in ["out", "self", "pipe/below", "socket/below"] {
        let mounts = [json!({"name": "data", "mountPath": "/part", "subPath": path})];
        pod["containers"].as_array_mut().unwrap().push(json!({"name": path.replace('/', "-"), "volumeMounts": mounts}));
    }
    pod["initContainers"] = json!([{"name": "make-files", "sh": make_files, "volumeMounts": [whole]}]);
    pod
}

/// Each of the other containers has probes that get one kind of endless or huge answer. `main` is done when every
/// server has been asked twice.
fn endless_answers() -> Value {
    let servers = [
        ("body", r"printf 'HTTP/1.1 200 OK\r\n\r\n'; exec yes"),
        ("header", r"printf 'HTTP/1.1 200 OK\r\nName: '; yes | tr -d '\n'"),
        ("interim", r"while printf 'HTTP/1.1 103 Early Hints\r\n\r\n'; do :; done"),
        ("grpc", r"printf '\0\0\0\4\0\0\0\0\0'; while printf '\0\0\0\377\0\0\0\0\0'; do :; done"),
    ];
    let mut work = String::new();
    for (port, (name, answer)) in (8001..).zip(servers) {
        work += &format!("cat >/tmp/{name} <<'END'\necho >>/data/{name}; read -t 1 request; {answer}\nEND\n");
        work += &format!("nc -ll -p {port} -e /bin/sh /tmp/{name} 2>/dev/null &\n");
    }
    work += r#"for name in body header interim grpc large endless; do
        until [ "$(cat $name 2>/dev/null | wc -l)" -ge 2 ]; do sleep 0.2; done; step; done"#;
    let mut pod = with_volume(&work);
    let mounts = pod["containers"][0]["volumeMounts"].clone();
    let get = |port: u16| json!({"httpGet": {"port": port}, "timeoutSeconds": 1000});
    let exec =
        |script: &str, seconds: u32| json!({"exec": {"command": ["sh", "-c", script]}, "timeoutSeconds": seconds});
    let large = exec("dd if=/dev/zero bs=1M count=15; echo >>/data/large", 1000);
    let pairs = [
        [get(8001), get(8002)],
        [get(8003), json!({"grpc": {"port": 8004}, "timeoutSeconds": 1000})],
        [large.clone(), large.clone()],
        [large, exec("echo >>/data/endless; exec yes", 1)],
    ];
    for (number, mut probes) in pairs.into_iter().enumerate() {
        for probe in &mut probes {
            (probe["periodSeconds"], probe["failureThreshold"]) = (json!(1), json!(10_000));
        }
        let [readiness, liveness] = probes;
        let name = format!("probed-{number}");
        let container =
            json!({"name": name, "volumeMounts": mounts, "readinessProbe": readiness, "livenessProbe": liveness});
        pod["containers"].as_array_mut().unwrap().push(container);
    }
    pod
}

/// The pod exits with 3, and leaves a termination message of a terabyte, nearly all of it a hole.
pub(super) fn huge_termination_message() -> Value {
    let script = "truncate -s 1000G /dev/termination-log && echo farewell >>/dev/termination-log && exit 3";
    json!({"restartPolicy": "Never", "containers": [{"sh": script}]})
}

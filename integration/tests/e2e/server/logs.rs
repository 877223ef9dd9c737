//! `kubectl logs`, through the API server.

use mesolet_integration::{ControlPlane, Machine, wait_for};
use serde_json::json;

use super::add;

pub(super) fn check(machine: &Machine, plane: &ControlPlane) {
    let talk = "printf '%020000d\\n' 0; echo two; until [ -e /tmp/go ]; do sleep 0.1; done; echo three >&2";
    add(plane, "talker", json!({"restartPolicy": "Never", "containers": [{"sh": talk}]}));
    let count = "echo >>/v/n; wc -l </v/n; [ $(wc -l </v/n) = 2 ] && exec sleep 3600";
    let main = json!({"sh": count, "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    add(plane, "again", json!({"containers": [main], "volumes": [{"name": "v", "emptyDir": {}}]}));
    add(plane, "waiting", json!({"containers": [{"image": "localhost:1/absent:1", "imagePullPolicy": "Never"}]}));
    let logs = |args: &str| plane.try_kubectl(&Vec::from_iter(["logs"].into_iter().chain(args.split(' '))));

    plane.wait_for_field("pod/talker", "/status/phase", "Running");
    let follower = machine.spawn(plane.command(&["logs", "--follow", "talker"]));
    follower.wait_for_stdout("two\n");
    std::fs::write(format!("/proc/{}/root/tmp/go", machine.wait_for_container("talker", "main").pid), "").unwrap();
    let whole = format!("{}\ntwo\nthree\n", "0".repeat(20_000));
    plane.wait_for_field("pod/talker", "/status/phase", "Succeeded");
    plane.wait_for_field("pod/again", "/status/containerStatuses/0/restartCount", 1);

    machine.check("logs --follow ends with the container", || {
        assert!(follower.wait().success().stdout == whole);
    });

    machine.check("logs --since, --tail and --limit-bytes select lines", || {
        assert!(logs("talker --since=1h --follow").success().stdout == whole);
        assert_eq!(logs("talker --tail=2 --limit-bytes=6").success().stdout, "two\nth");
        assert_eq!(logs("talker --since-time=2999-01-01T00:00:00Z").success().stdout, "");
    });
    machine.check("logs --timestamps has upstream's format", || {
        let stamped = logs("talker --timestamps").success().stdout;
        let times: Vec<_> = stamped.lines().map(|line| line.split_once(' ').unwrap().0).collect();
        assert!(times.len() == 3 && times.iter().all(|time| time.len() == 30 && time.ends_with('Z')), "{times:?}");
    });
    machine.check("logs --previous needs an earlier run", || {
        assert!(
            logs("talker -p")
                .expect_code(1)
                .stderr
                .contains("previous terminated container \"main\" in pod \"talker\" not found")
        );
    });

    machine.check("logs --previous shows the earlier run", || {
        wait_for("the second run", || logs("again").stdout == "2\n");
        assert_eq!(logs("again --previous").success().stdout, "1\n");
    });
    machine.check("logs of a waiting container gives the reason", || {
        wait_for("the reason", || logs("waiting").stderr.contains("is waiting to start: ErrImageNeverPull"));
    });
}

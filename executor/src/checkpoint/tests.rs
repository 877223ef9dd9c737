use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::*;

const ID: &str = "default.web.u.00000001.v1";
const VERSION_1: [(&str, &str); 4] = [
    ("runtime", r#"{"version":1,"content":"cri"}"#),
    (
        "node",
        concat!(
            r#"{"version":1,"content":{"placement":{"node_name":"n","hostname":"N","cadvisor":{"agent":{"cpus":1500,"memory":9},"#,
            r#""executor":{"cpus":100,"memory":1}}},"settings":{"generation":2,"flags":{"max-pods":"9"}},"#,
            r#""disconnected_since":{"secs":7,"nanos":0}}}"#,
        ),
    ),
    (
        "tasks/default.web.u.00000001.v1",
        concat!(
            r#"{"version":1,"content":{"life":{"started":[{"uid":"u","resources":{"cpus":100,"memory":1},"#,
            r#""grace":{"secs":30,"nanos":0},"from_api":false,"bind_by":null},{"deadline":{"secs":90,"nanos":0},"reason":"why","killed":true}]},"#,
            r#""arrived":true,"unacknowledged":[{"state":"TASK_KILLING","#,
            r#""task_id":{"value":"default.web.u.00000001.v1"},"uuid":"AQI="}],"has_run":true}}"#,
        ),
    ),
    (
        "pods/default.web.u.00000001.v1",
        concat!(
            r#"{"version":1,"content":{"revision":4,"ports":{"web":31000},"volumes":["pvc-1"],"#,
            r#""envelope":{"version":1,"bundle":{"uid":"u","pod":"#,
            r#"{"apiVersion":"v1","kind":"Pod","metadata":{"name":"web","uid":"u"}}},"#,
            r#""settings":{"generation":0,"flags":{}},"output_to_sandbox":true,"bound_by_api":false}}}"#,
        ),
    ),
];

fn stored() -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    Checkpoint::open(root.path()).unwrap();
    VERSION_1.iter().for_each(|(name, text)| fs::write(root.path().join("executor").join(name), text).unwrap());
    root
}

#[test]
fn version_1_reads_and_is_written_back_unchanged_with_mode_0600() {
    let (old, new) = (stored(), tempfile::tempdir().unwrap());
    fs::write(old.path().join("executor/tasks/.draft.tmp"), "{").unwrap();
    let (_, Recovered { node, tasks, pods, .. }) = Checkpoint::open(old.path()).unwrap();
    let (checkpoint, _) = Checkpoint::open(new.path()).unwrap();
    checkpoint.save_node(&node).unwrap();
    Checkpoint::save_runtime(new.path(), Checkpoint::runtime(old.path()).unwrap()).unwrap();
    checkpoint.save_task(&ID.into(), tasks.get(&ID.into())).unwrap();
    checkpoint.save_pod(&ID.into(), pods.get(&ID.into())).unwrap();
    for (name, text) in VERSION_1 {
        let path = new.path().join("executor").join(name);
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

fn corrupt(root: &Path, names: &[&str]) {
    names.iter().for_each(|name| fs::write(root.join("executor").join(name), "{\"version\":1,\"cont").unwrap());
}

#[test]
fn a_torn_or_missing_file_costs_nothing_while_it_has_its_copy() {
    let root = stored();
    let (checkpoint, intact) = Checkpoint::open(root.path()).unwrap();
    checkpoint.save_node(&intact.node).unwrap();
    checkpoint.save_task(&ID.into(), intact.tasks.get(&ID.into())).unwrap();
    checkpoint.save_pod(&ID.into(), intact.pods.get(&ID.into())).unwrap();
    for (name, _) in &VERSION_1[1..] {
        corrupt(root.path(), &[name]);
        assert_eq!(Checkpoint::open(root.path()).unwrap().1, intact, "{name}");
        fs::remove_file(root.path().join("executor").join(name)).unwrap();
        assert_eq!(Checkpoint::open(root.path()).unwrap().1, intact, "{name}");
        corrupt(root.path(), &[&format!("spare/{name}")]);
        assert_eq!(Checkpoint::open(root.path()).unwrap().1, intact, "{name}");
    }
}

#[test]
fn with_no_good_copy_only_that_task_is_lost_and_the_next_child_knows_it_too() {
    for part in ["tasks", "pods"] {
        let (root, other) = (stored(), "default.db.v.00000001.v1");
        for (name, text) in &VERSION_1[2..] {
            fs::write(root.path().join("executor").join(name.replace(ID, other)), text).unwrap();
        }
        corrupt(root.path(), &[&format!("{part}/{other}"), "node"]);
        for _ in 0..2 {
            let Recovered { node, tasks, unrecoverable, .. } = Checkpoint::open(root.path()).unwrap().1;
            assert_eq!((Vec::from_iter(tasks.into_keys()), unrecoverable), (vec![ID.into()], vec![other.into()]));
            assert_eq!(node.settings, Some(EncodedKubeletConfig::default()), "as the pod brought them");
        }
    }
}

#[test]
fn the_error_for_a_newer_version_names_the_file() {
    for (name, text) in &VERSION_1[1..] {
        let root = stored();
        fs::write(root.path().join("executor").join(name), text.replacen('1', "2", 1)).unwrap();
        let error = Checkpoint::open(root.path()).err().unwrap().to_string();
        assert!(error.contains(&format!("{name} has version 2")), "{error}");
    }
}

#[test]
fn version_1_of_a_pending_upgrade_reads() {
    let (root, settings) = (stored(), r#"{"generation":2,"flags":{}}"#);
    let upgrade = format!(r#""fetched":true,"args":["executor"],"patience_seconds":9,"settings":{settings}"#);
    let stored = format!(r#"{{"version":1,"content":{{{upgrade},"former_settings":{settings}}}}}"#);
    fs::write(root.path().join("executor/change"), stored).unwrap();
    assert_eq!(Checkpoint::pending_upgrade(root.path()).unwrap().timeout_seconds, 9);
}

#[test]
fn a_pod_with_no_task_is_removed() {
    let root = stored();
    Checkpoint::open(root.path()).unwrap().0.save_task(&ID.into(), None).unwrap();
    assert!(Checkpoint::open(root.path()).unwrap().1.pods.is_empty());
    assert!(!root.path().join("executor/pods").join(ID).exists());
}

#[test]
fn a_released_executors_checkpoint_reads_and_is_written_back_unchanged() {
    let old = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../integration/fixtures/df55a1e/node/executor"));
    let (copy, new) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mut names = Vec::from(["node", "runtime", "identity"].map(PathBuf::from));
    for folder in ["tasks", "pods"] {
        names.extend(fs::read_dir(old.join(folder)).unwrap().map(|it| Path::new(folder).join(it.unwrap().file_name())));
    }
    Checkpoint::open(copy.path()).unwrap();
    for name in &names {
        fs::copy(old.join(name), Checkpoint::directory(copy.path()).join(name)).unwrap();
    }

    let Recovered { node, tasks, pods, unrecoverable, .. } = Checkpoint::open(copy.path()).unwrap().1;
    assert!(unrecoverable.is_empty() && pods.values().any(|pod| !pod.volumes.is_empty()), "{unrecoverable:?}");
    let checkpoint = Checkpoint::open(new.path()).unwrap().0;
    checkpoint.save_node(&node).unwrap();
    Checkpoint::save_runtime(new.path(), Checkpoint::runtime(copy.path()).unwrap()).unwrap();
    Checkpoint::save_identity(new.path(), &Checkpoint::identity(copy.path()).unwrap()).unwrap();
    for (id, task) in &tasks {
        assert_eq!(id.as_str().parse::<mesolet_contract::TaskId>().unwrap().to_mesos(), *id);
        checkpoint.save_task(id, Some(task)).unwrap();
        checkpoint.save_pod(id, pods.get(id)).unwrap();
    }
    for name in names {
        let read = |folder: &Path| fs::read_to_string(folder.join(&name)).unwrap();
        assert_eq!(read(&Checkpoint::directory(new.path())), read(old));
    }
}

//! How the executor handles tasks and framework messages.

use mesolet_contract::{CpuAndMemory, EncodedKubeletConfig, ExecutorResponse, Request, SecretPolicy};
use mesolet_daemon::DirLock;
use mesolet_integration::{Machine, Runtime, wait_for};
use mesolet_pod::{Mebibytes, Millicpus};
use mesolet_proto::v1::TaskState::{TaskFailed, TaskFinished, TaskRunning, TaskStarting};
use serde_json::json;

use super::framework::Framework;
use super::{envelope, root, running};

#[test]
fn each_new_executor_reports_the_agents_resources_and_exits_when_idle() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&["--resources=cpus:1.5;mem:700"]);
    let mut framework = Framework::new(&machine, &mesos, &["--suicide-timeout=2s"]);
    let limit = |name, resource, divisor| json!({"name": name, "valueFrom": {"resourceFieldRef": {"resource": resource, "divisor": divisor}}});
    let env = [limit("CPU", "limits.cpu", "1m"), limit("MEM", "limits.memory", "1Mi")];
    let spec = json!({"restartPolicy": "Never", "containers": [{"sh": "echo $CPU $MEM $MESOS_EXECUTOR_CONTAINER_UUID", "env": env}]});
    let amounts = |cpus, mem| CpuAndMemory { cpus: Millicpus(cpus), memory: Mebibytes(mem).into() };
    for name in ["first", "second"] {
        let task = framework.launch(name, spec.clone());
        let reported = framework.wait_for(&task, TaskFinished).summary.unwrap().machine.unwrap();
        assert_eq!(
            [reported.capacity, reported.allocatable, reported.allocated],
            [amounts(1500, 700), amounts(1400, 600), amounts(300, 150)]
        );
        let sandbox = framework.sandbox(&task);
        assert_eq!(framework.output(&task), format!("1400 600 {}\n<end>", sandbox.file_name().unwrap().display()));
        machine.assert_clean();
        wait_for("Mesos to free the executor's share", || mesos.query("GET_EXECUTORS")["executors"][0].is_null());
        framework.forget_executor();
    }
}

#[test]
fn a_running_pod_is_not_restarted_by_bad_tasks_or_by_messages() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&[]);
    let mut framework = Framework::new(&machine, &mesos, &[]);
    let web = |colour: &str, cpu: &str| {
        let mounts = [json!({"name": "conf", "mountPath": "/conf"})];
        let main = json!({"volumeMounts": mounts, "resources": {"requests": {"cpu": cpu}}});
        let spec = json!({"containers": [main], "volumes": [{"name": "conf", "configMap": {"name": "conf"}}]});
        envelope(
            "web",
            spec,
            &format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: conf}}\ndata: {{colour: {colour}}}"),
        )
    };
    let (task, first) = web("red", "100m");
    framework.launch_data(&task, first.encode(SecretPolicy::Refuse).unwrap());
    let progress = framework.wait_for(&task, TaskRunning);
    assert!(progress.ip.is_some());
    let containers = running(&machine, "web");

    machine.check("a task with bad data fails with the cause", || {
        let valid = |name| envelope(name, json!({"containers": [{}]}), "");
        let escaping = String::from_utf8(valid("c").1.encode(SecretPolicy::Refuse).unwrap())
            .unwrap()
            .replace("\"main\"", "\"../x\"");
        for (name, data, cause) in [
            ("a", b"\xff no pod".to_vec(), "the task is not a pod"),
            ("b", first.encode(SecretPolicy::Refuse).unwrap(), "but it carries the pod uid-web"),
            ("c", escaping.into_bytes(), "containers[0].name"),
        ] {
            framework.launch_data(&valid(name).0, data);
            let message = framework.wait_for(&valid(name).0, TaskFailed).message;
            assert!(message.contains(cause), "{message}");
        }
    });

    machine.check("an update changes a ConfigMap in place, ignores an old revision, and refuses a resize", || {
        let mut update = |revision, colour, cpu| {
            let request = Request::Update { task: task.clone(), revision, bundle: web(colour, cpu).1.bundle };
            let ExecutorResponse::Updated { refusal, .. } = framework.request(&task, &request) else {
                panic!("another answer")
            };
            refusal
        };
        assert_eq!((update(2, "green", "100m"), update(1, "late", "100m")), (None, None));
        assert!(update(3, "large", "200m").unwrap().contains("launch it as a new pod"));
        let container = machine.wait_for_container("web", "main");
        wait_for("the new ConfigMap", || machine.exec(&container, "cat /conf/colour").stdout == "green");
    });

    machine.check("new settings apply to the next pod", || {
        let flags =
            [("max-pods", "1"), ("from-the-future", "1")].map(|(name, value)| (name.into(), value.into())).into();
        let answer = framework
            .request(&task, &Request::Configure(EncodedKubeletConfig { generation: 5, flags, ..<_>::default() }));
        assert_eq!(answer, ExecutorResponse::Configured { generation: 5, refusal: None });
        let surplus = framework.launch("surplus", json!({"containers": [{}]}));
        assert_eq!(framework.wait_for(&surplus, TaskFailed).summary.unwrap().reason.unwrap(), "OutOfpods");
    });
    machine.check("the first pod never restarts", || {
        assert_eq!((running(&machine, "web"), framework.states(&task)), (containers, vec![TaskStarting, TaskRunning]));
    });
}

#[test]
fn a_locked_root_directory_fails_the_task_with_the_cause() {
    let machine = Machine::without_runtime();
    let mesos = machine.start_mesos(&[]);
    let mut framework = Framework::new(&machine, &mesos, &[]);
    let lock = DirLock::acquire(&root(&machine)).unwrap();
    let task = framework.launch("first", json!({"containers": [{}]}));
    let message = framework.wait_for(&task, TaskFailed).message;
    assert!(message.contains(&format!("tmp/node is in use by process {}", std::process::id())), "{message}");
    wait_for("the executor to exit", || mesos.query("GET_EXECUTORS")["executors"][0].is_null());
    assert!(root(&machine).join("lock").exists());
    drop(lock);
}

#[test]
fn a_missing_runtime_fails_the_task_with_the_cause() {
    let machine = Machine::without_runtime();
    let mesos = machine.start_mesos(&[]);
    let mut framework = Framework::new(&machine, &mesos, &[]);
    let task = framework.launch("second", json!({"containers": [{}]}));
    let message = framework.wait_for(&task, TaskFailed).message;
    assert!(message.starts_with("no container runtime answers"), "{message}");
    machine.assert_clean();
}

//! No secret is where Mesos stores or serves it, or in a log.

use std::fs;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use mesolet_integration::*;
use serde_json::{Value, json};

use super::{LISTEN, Scheduler};

const VALUE: &str = "hunter2-of-the-pod";
const REGISTRY_PASSWORD: &str = "hunter2-of-the-registry";

fn objects() -> [Value; 2] {
    let config = json!({"auths": {"localhost:1": {"username": "me", "password": REGISTRY_PASSWORD}}}).to_string();
    [
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"KEY": VALUE}}),
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "pull"},
               "type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": config}}),
    ]
}

/// A pod whose containers each leak the Secret in a different way, though none prints it.
fn leaky() -> Value {
    let leak = json!({"exec": {"command": ["sh", "-c", "echo $KEY; touch /probed; exit 1"]}});
    let mut containers = json!([
        {"readinessProbe": {"exec": leak["exec"], "periodSeconds": 1}, "volumeMounts": [{"name": "keys", "mountPath": "/keys"}]},
        {"name": "command", "command": ["/$(KEY)"]},
        {"name": "message", "sh": "echo $KEY >/dev/termination-log; exit 1"},
        {"name": "hook", "lifecycle": {"postStart": leak}},
        {"name": "pull", "image": "localhost:1/absent"},
    ]);
    containers
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .for_each(|it| it["envFrom"] = json!([{"secretRef": {"name": "keys"}}]));
    json!({
        "restartPolicy": "Never", "containers": containers, "imagePullSecrets": [{"name": "pull"}],
        "volumes": [{"name": "keys", "secret": {"secretName": "keys"}}],
    })
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let below =
        |path: PathBuf| if path.is_dir() { files(&path) } else { Vec::from_iter(path.is_file().then_some(path)) };
    entries.filter(|path| !path.is_symlink()).flat_map(below).collect()
}

/// Texts to search for a secret, each with the place that it came from.
#[derive(Default)]
struct SearchedTexts(Vec<(String, String)>);

impl SearchedTexts {
    fn add_folder(&mut self, folder: impl AsRef<Path>) {
        let before = self.0.len();
        let read = |path: PathBuf| {
            Some((path.display().to_string(), String::from_utf8_lossy(&fs::read(&path).ok()?).into_owned()))
        };
        self.0.extend(files(folder.as_ref()).into_iter().filter_map(read));
        assert!(self.0.len() > before, "{} is empty", folder.as_ref().display());
    }

    fn add_mesos(&mut self, machine: &Machine, address: &str) {
        self.0.push((address.to_owned(), machine.call_mesos(address, &json!({"type": "GET_STATE"})).to_string()));
    }

    fn add_scheduler(&mut self, address: &str) {
        for path in ["/configz", "/metrics", "/api/v1/state", "/api/v1/agents"] {
            self.0.push((path.to_owned(), http::get(address, path).and_then(http::Reply::ok).unwrap().text()));
        }
    }

    /// The places that have the secret: in plain text, or in base64 at any alignment, as Mesos's JSON encodes bytes.
    fn places_of(&self, secret: &str) -> Vec<&str> {
        let encoded =
            (0..3).map(|skip| &secret.as_bytes()[skip..]).map(|it| BASE64_STANDARD.encode(&it[..it.len() / 3 * 3]));
        let forms = Vec::from_iter(encoded.chain([secret.to_owned()]));
        self.0
            .iter()
            .filter(|(_, text)| forms.iter().any(|form| text.contains(form)))
            .map(|(place, _)| &**place)
            .collect()
    }
}

#[test]
fn secrets_that_pass_through_mesos_stay_in_the_nodes_private_directory() {
    let machine = Machine::start(Runtime::Docker);
    let variables = json!({"MESOLET_CGROUP_ROOT": machine.cgroup_root(), "MESOLET_LOG_LEVEL": "trace"});
    let mesos = machine.start_mesos(&["--log-level=trace", &format!("--executor-environment-variables={variables}")]);
    machine.write("principal", SECRET);
    let flags = ["--allow-plaintext-secrets", "--log-level=trace", "--principal", PRINCIPAL, "--secret-file=principal"];
    let scheduler = Scheduler::start(&machine, &mesos, &flags);
    let [keys, pull] = objects();
    machine.write("pods/leaky.yaml", format!("{}\n---\n{keys}\n---\n{pull}", pod("leaky", leaky())));
    let main = machine.wait_for_container("leaky", "main");
    wait_for("the probe", || machine.exec(&main, "test -e /probed").code == 0);
    wait_for("every failure to be reported", || {
        let summary = scheduler.pod("leaky")["task"]["summary"].to_string();
        let complete =
            summary.contains("[secret]") && summary.matches("exited").count() >= 3 && summary.contains("Pull");
        if complete { Ok(()) } else { Err(summary) }
    });

    let (mut private, mut public) = (SearchedTexts::default(), SearchedTexts::default());
    private.add_folder("/var/lib/kubelet");
    public.add_scheduler(LISTEN);
    public.0.extend(machine.processes().iter().map(|it| (format!("process {}", it.pid), it.args.join(" "))));
    [mesos.address(), mesos.agent()].into_iter().for_each(|address| public.add_mesos(&machine, address));
    scheduler.remove("leaky");
    wait_for("the task to end", || mesos.tasks()[0]["state"] == "TASK_KILLED");
    [mesos.address(), mesos.agent()].into_iter().for_each(|address| public.add_mesos(&machine, address));
    ["agent", "master", "logs"].into_iter().for_each(|folder| public.add_folder(machine.dir().join(folder)));
    // mesolet does not control what Docker logs.
    public.0.retain(|(place, _)| !place.ends_with("dockerd.err"));
    for secret in [VALUE, REGISTRY_PASSWORD] {
        assert!(!private.places_of(secret).is_empty(), "the search cannot find {secret}");
    }
    for secret in [VALUE, REGISTRY_PASSWORD, SECRET] {
        assert_eq!(public.places_of(secret), [""; 0], "{secret}");
    }
}

#[test]
#[ignore = "make test-long"]
fn an_api_servers_secrets_a_pods_token_and_the_nodes_key_never_reach_mesos() {
    let machine = Machine::without_runtime();
    let cluster = machine.start_cluster(Runtime::Cri, 1, &["--arg=scheduler=--log-level=trace"]);
    objects().into_iter().for_each(|object| cluster.apply(object));
    wait_for("the service account", || !cluster.get("serviceaccount/default").is_null());
    cluster.apply(pod("leaky", leaky()));
    wait_for("the API server to be told", || {
        let events = json!(cluster.list("events")).to_string();
        ["Unhealthy", "FailedPostStartHook", "ErrImagePull"].iter().all(|reason| events.contains(reason))
    });
    let token = cluster.kubectl(&[
        "exec",
        "leaky",
        "-c=main",
        "--",
        "cat",
        "/var/run/secrets/kubernetes.io/serviceaccount/token",
    ]);
    let identity = cluster.on("agent-1", &["cat", "/var/lib/kubelet/executor/identity"]).success().stdout;
    let identity: Value = serde_json::from_str(&identity).unwrap();
    // The line of the PEM text that is mostly the private part.
    let key = &identity["content"]["key"].as_str().unwrap().lines().nth(2).unwrap()[..24];

    let mut public = SearchedTexts::default();
    public.add_scheduler("10.201.0.1:10251");
    [cluster.master(), "10.201.0.2:5051"].into_iter().for_each(|address| public.add_mesos(&machine, address));
    cluster.kubectl(&["delete", "pod", "leaky"]);
    [cluster.master(), "10.201.0.2:5051"].into_iter().for_each(|address| public.add_mesos(&machine, address));
    ["agent-1/agent", "control/master"]
        .into_iter()
        .for_each(|it| public.add_folder(cluster.dir().join("hosts").join(it)));
    let logs = [("control", "scheduler"), ("control", "master"), ("agent-1", "agent")];
    public.0.extend(logs.map(|(host, part)| (part.to_owned(), cluster.log(host, part))));
    assert!(
        public.places_of("leaky").iter().any(|place| place.ends_with("stderr")),
        "the executor's log is not searched"
    );
    for secret in [VALUE, REGISTRY_PASSWORD, token.trim().rsplit('.').next().unwrap(), key] {
        assert_eq!(public.places_of(secret), [""; 0], "{secret}");
    }
}

use serde_json::json;

use super::*;

const POD: &str = "\
apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  containers:
    - name: c
      image: a
";

fn parse_ok(text: &str) -> Manifests {
    parse("f.yaml", text.as_bytes()).unwrap_or_else(|errors| panic!("{errors}"))
}

fn pods(bytes: &[u8]) -> Vec<Pod> {
    parse("f.yaml", bytes).unwrap().workloads.into_iter().map(|workload| workload.pod).collect()
}

fn error(text: &str) -> String {
    parse("f.yaml", text.as_bytes()).unwrap_err().to_string()
}

fn lines(diagnostics: &[Diagnostic]) -> Vec<String> {
    diagnostics.iter().map(ToString::to_string).collect()
}

fn workload(kind: &str, version: &str, own: &str, pod: &str) -> String {
    let template = format!("{{spec: {{containers: [{{name: c, image: a}}], {pod}}}}}");
    format!("apiVersion: {version}\nkind: {kind}\nmetadata: {{name: w}}\nspec:\n  template: {template}\n  {own}\n")
}

#[test]
fn every_way_of_saving_a_file_reads_the_same() {
    let object = json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"},
        "spec": {"containers": [{"name": "c", "image": "a"}]},
    });
    let utf16 = |bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{POD}").encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    let texts = [
        format!("\u{feff}{POD}"),
        POD.replace('\n', "\r\n"),
        format!("# head\n---\n---\n{}...\n---\n# only a comment\n", POD.replace('\n', " # note\n")),
        format!("{object:#}").replace("  ", "\t"),
        format!("{{\"apiVersion\": \"v1\", \"kind\": \"Service\"}}\n{object}"),
        json!({"apiVersion": "v1", "kind": "List", "items": [object]}).to_string(),
        "{apiVersion: v1, kind: PodList, items: [{metadata: {name: web}, spec: {containers: [{name: c, image: a}]}}]}"
            .into(),
        format!(
            "x-base: &base {{image: a, name: other}}\n{}",
            POD.replace("name: c", "<<: *base").replace("image: a", "name: c")
        ),
        POD.replace(
            "web\n",
            "web\n  uid: u\n  creationTimestamp: 2020-01-01T00:00:00Z\n  managedFields: [{fieldsV1: {f: {}}}]\n",
        ) + "      env: null\nstatus: {phase: Running}",
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]) {
        assert_eq!(pods(&bytes), pods(POD.as_bytes()), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn scalars_are_those_of_yaml_1_1() {
    let text = format!(
        "{POD}      tty: yes\n      args: [2001-01-01, 1.2.3, '0644', 12:30, !!str 5, null, \"\\ud83d\\ude00\"]
      resources: {{limits: {{cpu: .5, memory: 1e6}}}}
  volumes: [{{name: v, secret: {{secretName: s, defaultMode: 0640}}}}]
  activeDeadlineSeconds: 1_000.0"
    );
    let spec = json!(pods(text.as_bytes())[0].spec);
    assert_eq!(spec["containers"][0]["tty"], true);
    assert_eq!(spec["containers"][0]["args"], json!(["2001-01-01", "1.2.3", "0644", "12:30", "5", "", "\u{1f600}"]));
    assert_eq!(spec["containers"][0]["resources"]["limits"], json!({"cpu": "500m", "memory": "1M"}));
    assert_eq!(spec["volumes"][0]["secret"]["defaultMode"], 0o640);
    assert_eq!(spec["activeDeadlineSeconds"], 1000);
}

#[test]
fn what_kubectl_changes_silently_is_warned_about() {
    let workload = &parse_ok(&format!("{POD}      image: b\n  nodeSelector: {{on: x}}")).workloads[0];
    assert_eq!(workload.pod.containers()[0].image.as_deref(), Some("b"));
    assert_eq!(
        lines(&workload.warnings),
        [
            "f.yaml:9: spec.containers[0].image: the value on line 8 is replaced by this one",
            "f.yaml:10: spec.nodeSelector.true: YAML reads the key on as \"true\"; put it in quotes to keep it",
        ]
    );
}

#[test]
fn every_error_has_its_file_line_field_and_advice() {
    let text = format!(
        "{POD}      comand: [a]\n      env: [{{name: A, value: no}}]\n      volumes: []
      resources:\n        limits:\n          memory: 1gb"
    );
    assert_eq!(
        error(&text).lines().collect::<Vec<_>>(),
        [
            r#"f.yaml:9: spec.containers[0].comand: unknown field; did you mean "command"?"#,
            "f.yaml:10: spec.containers[0].env[0].value: must be text, but reads as true or false; put it in quotes",
            "f.yaml:11: spec.containers[0].volumes: unknown field here; it belongs one level up, so check its indentation",
            r#"f.yaml:14: spec.containers[0].resources.limits.memory: "1gb" is not a quantity; did you mean "1G" or "1Gi"?"#,
        ]
    );
}

#[test]
fn text_that_is_not_a_manifest_is_refused_with_the_cause() {
    for (text, start) in [
        ("a: 1\n b: [", "f.yaml:2: not valid YAML or JSON"),
        ("a:\n  b: c\n\td: []", "f.yaml:3: not valid YAML: indent with spaces"),
        ("just words", "f.yaml:1: is not a Kubernetes object"),
        ("a: 1\n\0", "f.yaml:2: has a zero byte"),
        ("a: 1\nname: {{ .Values.name }}", "f.yaml:2: a key must be text; if this is a template"),
        ("a: &a [*a]", "f.yaml:1: an alias may not be inside"),
        (&POD.replace("kind", "Kind"), "f.yaml:1: kind: is required"),
        (&POD.replace("Pod", "pod"), "f.yaml:2: kind: \"pod\" is not a kind; did you mean \"Pod\"?"),
        (&POD.replace("Pod", "' Pod '"), "f.yaml:2: kind: \" Pod \" is not a kind"),
        (&POD.replace("Pod", "Job"), "f.yaml:1: apiVersion: \"v1\" has no Job; write \"batch/v1\""),
        (&POD.replace("name: web", "labels: {}"), "f.yaml:3: metadata.name: is required"),
    ] {
        assert!(error(text).starts_with(start), "{}", error(text));
    }
}

#[test]
fn a_file_past_a_limit_is_refused() {
    let chain = |width: usize, levels: usize, seed: &str| {
        let level = |n: usize| format!("a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); width].join(","));
        format!("a0: &a0 {seed}\n{}", (1..=levels).map(level).collect::<String>())
    };
    assert!(error(&" ".repeat(MAX_BYTES + 1)).contains("larger than 16 MiB"));
    assert!(error(&"- ".repeat(MAX_DEPTH + 1)).contains("deeper than the limit"));
    assert!(error(&chain(1, MAX_DEPTH + 1, "x")).contains("deeper than the limit"));
    assert!(error(&chain(9, 9, "x")).contains("1000000 values"));
    assert!(error(&chain(9, 4, &"x".repeat(10_000))).contains("16 MiB, with its aliases expanded"));
    assert!(error(&"--- a\n".repeat(MAX_OBJECTS + 1)).contains("10000 objects"));
}

#[test]
fn a_workload_with_too_many_items_is_refused_before_it_is_decoded() {
    let with_args = |count| format!("{POD}      args: [{}]", "a,".repeat(count));
    assert_eq!(parse_ok(&with_args(MAX_ITEMS - 1)).workloads.len(), 1);
    for text in [with_args(MAX_ITEMS), format!("{POD}  initContainers: [{}]", "{},".repeat(MAX_ITEMS))] {
        assert_eq!(error(&text), "f.yaml:1: has more than the limit of 20000 items in its lists");
    }
}

#[test]
fn every_kind_of_workload_gives_one_pod_and_other_kinds_none() {
    let long_running =
        ["Deployment", "DaemonSet", "ReplicaSet", "StatefulSet"].map(|kind| workload(kind, "apps/v1", "", ""));
    let spec = "{spec: {restartPolicy: Never, containers: [{name: c, image: a}]}}";
    let others = [
        workload("ReplicationController", "v1", "", ""),
        workload("Job", "batch/v1", "", "restartPolicy: Never"),
        format!(
            "{{apiVersion: batch/v1, kind: CronJob, metadata: {{name: w}}, spec: {{jobTemplate: {{spec: {{template: {spec}}}}}}}}}"
        ),
        format!("{{apiVersion: v1, kind: PodTemplate, metadata: {{name: w}}, template: {spec}}}"),
    ];
    for text in long_running.iter().chain(&others) {
        let [workload] = &parse_ok(text).workloads[..] else { panic!("{text}") };
        assert_eq!(workload.pod.full_name().to_string(), "default/w");
        assert!(workload.notes[0].to_string().contains(&format!("one replica of this {}", workload.kind)));
    }
    assert_eq!(parse_ok(&workload("Job", "batch.example.com/v1", "", "")), Manifests::default());
}

#[test]
fn a_misspelling_is_an_error_only_inside_the_template() {
    let outside = parse_ok(&workload("Deployment", "apps/v1", "replica: 2", ""));
    assert_eq!(
        lines(&outside.workloads[0].warnings),
        [r#"f.yaml:6: spec.replica: unknown field; did you mean "replicas"?"#]
    );
    let inside = error(&workload("Deployment", "apps/v1", "", "hostnetwork: true"));
    assert_eq!(inside, r#"f.yaml:5: spec.template.spec.hostnetwork: unknown field; did you mean "hostNetwork"?"#);
    let policy = error(&workload("Job", "batch/v1", "", ""));
    assert_eq!(policy, "f.yaml:5: spec.template.spec.restartPolicy: must be OnFailure or Never in a Job");
}

#[test]
fn a_stateful_set_is_its_first_replica_with_its_claims() {
    let text = workload("StatefulSet", "apps/v1", "volumeClaimTemplates: [{metadata: {name: data}}]", "");
    let workload =
        &parse_ok(&text.replace("image: a", "image: a, volumeMounts: [{name: data, mountPath: /d}]")).workloads[0];
    assert_eq!(workload.pod.pod_spec().hostname.as_deref(), Some("w-0"));
    assert!(lines(&workload.refusals)[0].starts_with("f.yaml:6: spec.volumeClaimTemplates[0]: not supported"));
}

#[test]
fn generated_names_differ_within_a_file_and_a_repeated_name_cannot_run() {
    let twice = |text: &str| format!("{text}---\n{text}");
    let generated = twice(&POD.replace("name: web", "generateName: web-"));
    let names = || pods(generated.as_bytes()).iter().map(|pod| pod.full_name().name).collect::<Vec<_>>();
    assert!(names()[0].starts_with("web-") && names()[0].len() == 9 && names()[0] != names()[1]);
    assert_eq!(names(), names());
    let repeated = parse_ok(&twice(POD)).workloads;
    assert!(repeated[0].refusals.is_empty());
    assert_eq!(
        lines(&repeated[1].refusals),
        ["f.yaml:10: the pod at f.yaml:1 is also named default/web; rename one of them"]
    );
}

#[test]
fn a_pod_gets_the_objects_that_it_refers_to_from_any_file_of_a_directory() {
    let directory = tempfile::tempdir().unwrap();
    let object =
        |kind, metadata, body| format!("--- {{apiVersion: v1, kind: {kind}, metadata: {{{metadata}}}, {body}}}\n");
    let objects = [
        object("Secret", "name: s", "data: {a: b2xk, b: b2xk}, stringData: {a: new}"),
        object("Secret", "name: unused", "data: {a: not base64}"),
        object("ConfigMap", "name: m, namespace: other", "data: {}"),
    ];
    std::fs::write(
        directory.path().join("a.yaml"),
        format!("{POD}      envFrom: [{{secretRef: {{name: s}}}}, {{configMapRef: {{name: m}}}}]"),
    )
    .unwrap();
    std::fs::write(directory.path().join("b.yml"), objects.concat()).unwrap();
    std::fs::write(directory.path().join("README.md"), "[").unwrap();
    let Manifests { workloads, warnings } = read(&[directory.path()]).unwrap();
    let ReferencedObjects { config_maps, secrets } = &workloads[0].referenced_objects;
    assert_eq!((config_maps.len(), secrets.len()), (0, 1));
    assert_eq!(json!(secrets[0].data), json!({"a": "bmV3", "b": "b2xk"}));
    assert!(lines(&workloads[0].warnings)[0].contains("no ConfigMap \"m\" of namespace default"));
    assert!(
        lines(&warnings)[0].contains("b.yml:2: data.a: must be base64") && !lines(&warnings)[0].contains("not base64")
    );
}

#[test]
fn a_pod_cannot_run_with_an_invalid_object() {
    let secret = "--- {apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {../up: x}}";
    let manifests = parse_ok(&format!("{POD}  imagePullSecrets: [{{name: s}}]\n{secret}"));
    assert_eq!(lines(&manifests.workloads[0].refusals), ["f.yaml:1: its Secret \"s\", at f.yaml:10, is invalid"]);
    assert!(lines(&manifests.warnings)[0].starts_with("f.yaml:10: data[\"../up\"]: "));
}

//! `mesolet check`.

use mesolet_integration::*;
use serde_json::{Value, json};

const MANIFEST: &str = "\
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  template:
    spec:
      containers:
        - {name: c, image: a, resources: {limits: {cpu: 1.5, memory: 1G}}, ports: [{containerPort: 80, hostPort: 8080}]}
--- {apiVersion: v1, kind: Service, metadata: {name: web}}
--- {apiVersion: v1, kind: Pod, metadata: {name: not-linux}, spec: {os: {name: windows}, containers: [{name: c, image: a}]}}
";

fn check(machine: &Machine, words: &[&str]) -> Output {
    let mut command = machine.mesolet(&["check"]);
    command.args(words).current_dir(machine.dir());
    machine.output(command)
}

#[test]
fn the_table_shows_what_each_pod_requests_and_why_one_cannot_run() {
    let machine = Machine::without_runtime();
    machine.write("pods/a.yaml", MANIFEST);
    assert_eq!(
        check(&machine, &["pods"]).success().stdout.lines().collect::<Vec<_>>(),
        [
            "NAMESPACE  NAME       KIND        CPUS  MEM    PORTS",
            "shop       web        Deployment  1.5   954Mi  8080",
            "default    not-linux  Pod         0.01  64Mi   -",
            "  cannot run: pods/a.yaml:10: spec.os.name: not supported: mesolet runs Linux containers only",
        ]
    );
    machine.write("pods/a.yaml", MANIFEST.replace("8080", "5051"));
    let table = check(&machine, &["pods"]).success().stdout;
    assert!(table.contains("cannot run: web needs host port 5051, which is reserved for the Mesos agent"), "{table}");
}

#[test]
fn json_output_reads_stdin_and_applies_the_default_requests() {
    let machine = Machine::without_runtime();
    machine.write("pods/a.yaml", MANIFEST);
    let mut piped = machine.command("sh");
    piped.args(["-c", r#""$0" check - -o json --default-cpu 2 --default_memory 1Gi <pods/a.yaml"#]);
    piped.arg(machine.mesolet(&[]).get_program()).current_dir(machine.dir());
    let output = machine.output(piped).success();
    assert_eq!(
        serde_json::from_str::<Value>(&output.stdout).unwrap(),
        json!([
            {"namespace": "shop", "name": "web", "cpus": 1.5, "mem": 954, "ports": [8080]},
            {"namespace": "default", "name": "not-linux", "cpus": 2.0, "mem": 1024, "ports": []},
        ])
    );
    assert!(output.stderr.starts_with("cannot run: <stdin>:10: spec.os.name"), "{output}");
}

#[test]
fn a_bad_file_fails_the_check_and_its_control_characters_are_escaped() {
    let machine = Machine::without_runtime();
    machine.write("good.yaml", MANIFEST);
    machine.write("bad\u{1b}.yaml", MANIFEST.replace("name: c,", r#"name: c, "\e[2J\n": 1,"#));
    let output = check(&machine, &["good.yaml", "bad\u{1b}.yaml", "absent.yaml"]).expect_code(1);
    assert!(output.stdout.contains("shop "), "{output}");
    assert!(output.stderr.contains("error: absent.yaml: cannot be read"), "{output}");
    assert_eq!(output.stderr.matches(char::is_control).collect::<String>(), "\n\n\n", "{output}");
}

//! `mesolet doctor` against Apache Mesos: its flags, its ACLs and its TLS.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use mesolet_integration::{Acls, Machine, Mesos, Process, Profile, Runtime, SECRET, pod, wait_for};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::doctor::Findings;

fn doctor(machine: &Machine, mesos: &Mesos, flags: &[&str]) -> Findings {
    Findings::of(machine, &[&["--master", mesos.master(), "--pods=pods"], flags].concat())
}

#[test]
#[ignore = "make test-real-mesos"]
fn doctor_passes_a_mesos_with_no_authentication() {
    let machine = &Machine::start(Runtime::Cri);
    machine.real_mesos_with(Profile::Open);
    let mesos = machine.start_mesos(&[]);
    doctor(machine, &mesos, &[])
        .has_no_failure()
        .has("ok", "master", "Mesos 1.")
        .has("ok", "acls", "has none")
        .has("warning", "credentials", "as root")
        .has("warning", "agent-timeouts", "is 2secs")
        .has("unknown", "executor", "--probe");
    doctor(machine, &mesos, &["--probe"]).has_no_failure().has("ok", "executor", "a task ran").has("ok", "runtime", "");
}

#[test]
#[ignore = "make test-real-mesos-acls"]
fn doctor_names_each_acl_that_is_taken_out_of_the_shipped_file() {
    let machine = &Machine::start(Runtime::Cri);
    let real = machine.real_mesos_with(Profile::Hardened);
    let mesos = machine.start_mesos(&[]);
    let names = Acls::shipped().names();
    let with = |flags: &[&str]| doctor(machine, &mesos, &[&["--role=mesolet"], flags].concat());
    machine.check("the whole file is enough", || {
        with(&["--probe"])
            .has_no_failure()
            .has("ok", "acls", "all that the scheduler does")
            .has("ok", "acls", "run_tasks and access_sandboxes")
            .has("ok", "agent-tls", "")
            .has("warning", "agent", "--cgroups_enable_cfs");
    });
    for name in &names {
        machine.check(name, || {
            real.set_acls(&Acls::shipped().without(name).with_tester());
            mesos.kill_agent();
            mesos.kill_master();
            mesos.start_master();
            mesos.start_agent();
            if name != "register_agents" {
                wait_for("the agent to rejoin", || mesos.query("GET_AGENTS")["agents"][0]["active"] == true);
            }
            wait_for("a leader", || mesos.query("GET_HEALTH")["healthy"] == true);
            let mut expected = vec![name.as_str()];
            // The master does not show why it refused an agent, and one with static reservations needs both.
            expected.extend((name == "register_agents").then_some("reserve_resources"));
            assert_eq!(with(&[]).blames(&names), expected);
        });
    }
}

#[test]
#[ignore = "make test-real-mesos-acls"]
fn answers_name_the_missing_acls_that_no_flag_shows() {
    let machine = &Machine::start(Runtime::Cri);
    let real = machine.real_mesos_with(Profile::Secure);
    let mesos = machine.start_mesos(&[]);
    let names = Acls::shipped().names();
    for lacking in [
        &["register_frameworks"][..],
        &["run_tasks", "view_roles"],
        &["access_sandboxes", "view_tasks"],
        &["teardown_frameworks", "view_frameworks"],
    ] {
        machine.check(lacking[0], || {
            let mut lacking = [lacking, &["view_flags"]].concat();
            real.set_acls(&lacking.iter().fold(Acls::shipped(), |acls, name| acls.without(name)).with_tester());
            mesos.restart();
            let mut blamed = doctor(machine, &mesos, &["--probe"]).blames(&names);
            blamed.sort();
            lacking.sort();
            assert_eq!(blamed, lacking);
        });
    }

    let no_flags = Acls::shipped().without("view_flags");
    machine.check("run_tasks on the agent alone", || {
        real.set_acls(&no_flags.clone().with_tester());
        mesos.restart();
        real.set_acls(&no_flags.clone().without("run_tasks").with_tester());
        mesos.kill_agent();
        mesos.start_agent();
        wait_for("the agent to rejoin", || mesos.query("GET_AGENTS")["agents"][0]["active"] == true);
        doctor(machine, &mesos, &["--probe"]).has("failure", "acls", "its own ACLs refuse run_tasks");
    });
    machine.check("view_executors, by a running framework", || {
        real.set_acls(&no_flags.clone().without("view_executors").with_tester());
        mesos.restart();
        let flags = ["--master", mesos.master(), "--framework-name=mesolet"];
        let _run = machine.spawn_run(&pod("p", json!({"containers": [{}]})).to_string(), &flags);
        machine.wait_for_container("p", "main");
        assert_eq!(doctor(machine, &mesos, &[]).blames(&names), ["view_executors", "view_flags"]);
    });
}

#[test]
#[ignore = "make test-real-mesos"]
fn doctor_fails_an_agent_on_which_root_cannot_mount() {
    let machine = &Machine::start(Runtime::Cri);
    machine.real_mesos_with(Profile::Open);
    // Apache Mesos aborts if the kernel has capabilities that it does not know, as every one since 5.8 does.
    let last_known = machine.write("cap_last_cap", "37\n");
    machine
        .output(machine.command("mount").arg("--bind").arg(last_known).arg("/proc/sys/kernel/cap_last_cap"))
        .success();
    let few =
        json!({"capabilities": ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "NET_ADMIN", "NET_RAW", "SYS_PTRACE"]});
    let mesos =
        machine.start_mesos(&["--isolation=cgroups/cpu,linux/capabilities", &format!("--bounding-capabilities={few}")]);
    doctor(machine, &mesos, &["--probe"]).has("failure", "agent", "--bounding_capabilities lacks SYS_ADMIN").has(
        "failure",
        "privileges",
        "CAP_SYS_ADMIN",
    );

    machine.step("a pod with a volume in memory, as a token is, cannot start there");
    let spec = json!({
        "containers": [{"volumeMounts": [{"name": "v", "mountPath": "/v"}]}],
        "volumes": [{"name": "v", "emptyDir": {"medium": "Memory"}}],
    });
    let run = machine.spawn_run(&pod("p", spec).to_string(), &["--master", mesos.master()]);
    run.wait_for_stderr("not permitted");
}

/// A JWT, signed with HMAC-SHA256.
fn signed_token(key: &str) -> String {
    let pad = |mask: u8| Vec::from_iter(key.bytes().chain(std::iter::repeat(0)).take(64).map(|byte| byte ^ mask));
    let body =
        [r#"{"alg":"HS256","typ":"JWT"}"#, r#"{"sub":"reader"}"#].map(|it| BASE64_URL_SAFE_NO_PAD.encode(it)).join(".");
    let inner = Sha256::new().chain_update(pad(0x36)).chain_update(&body).finalize();
    let signature = Sha256::new().chain_update(pad(0x5c)).chain_update(inner).finalize();
    format!("{body}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

#[test]
#[ignore = "make test-real-mesos"]
fn an_agent_takes_a_token_that_its_key_has_signed() {
    let machine = &Machine::without_runtime();
    machine.real_mesos_with(Profile::Secure);
    let mesos = machine.start_mesos(&[]);
    let with_key = |key: &str| {
        let mut doctor = machine.mesolet(&["doctor", "--master", mesos.master(), "--pods=pods", "--agent-token-file"]);
        doctor.arg(machine.write("token", signed_token(key)));
        Findings::from(machine, doctor.env_remove("MESOLET_AGENT_PRINCIPAL").env_remove("MESOLET_AGENT_SECRET_FILE"))
    };
    with_key(SECRET).has("warning", "agent-timeouts", "is 2secs");
    with_key("another").has("warning", "agent", "it refuses the credentials");
}

/// Starts a master or agent with TLS, and with a certificate that has nothing but the common name `localhost`.
fn start_with_tls(machine: &Machine, part: &str, port: u16, flags: &[&str]) -> Process {
    let mut command = machine.command(machine.real_mesos().program());
    command.args(["local", part, &format!("--listen=127.0.0.1:{port}"), "--dir", part]).args(flags);
    command.env("LIBPROCESS_SSL_ENABLED", "1").env("LIBPROCESS_SSL_CIPHERS", "ECDHE+AESGCM");
    command.env("LIBPROCESS_SSL_CERT_FILE", machine.dir().join("own.crt"));
    let process = machine.spawn(command.env("LIBPROCESS_SSL_KEY_FILE", machine.dir().join("own.key")));
    process.wait_for_stderr(if part == "master" { "Recovered 0 agents" } else { "egistered with master" });
    process
}

#[test]
#[ignore = "make test-real-mesos"]
fn an_agents_certificate_needs_no_address_and_doctor_names_one_that_is_refused() {
    let machine = &Machine::start(Runtime::Cri);
    machine.real_mesos_with(Profile::Open);
    let named = |name: &str, is_ca| {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = is_ca;
        params
    };
    let authority = |name| named(name, IsCa::Ca(BasicConstraints::Unconstrained));
    let [ca, other] = ["ca", "other"]
        .map(|name| CertifiedIssuer::self_signed(authority(name), KeyPair::generate().unwrap()).unwrap());
    let key = KeyPair::generate().unwrap();
    let cert = machine.write("own.crt", named("localhost", IsCa::NoCa).signed_by(&key, &ca).unwrap().pem());
    let key = machine.write("own.key", key.serialize_pem());
    machine.write("ca.crt", ca.pem());

    let _master = start_with_tls(machine, "master", 5050, &[]);
    let start_agent = |variables: Value| {
        start_with_tls(machine, "agent", 5051, &[&format!("--executor-environment-variables={variables}")])
    };
    let access = ["--master=https://localhost:5050", "--ca-file=ca.crt"];
    let with = |flags: &[&str]| Findings::of(machine, &[&access[..], &["--pods=pods"], flags].concat());
    let node = ["--node", "--agent=https://localhost:5051"];
    machine.check("the agent's own certificate, under the older names, is enough", || {
        let ciphers = "ECDHE+AESGCM";
        let _agent = start_agent(
            json!({"SSL_ENABLED": "1", "SSL_CERT_FILE": cert, "SSL_KEY_FILE": key, "SSL_CIPHERS": ciphers}),
        );
        with(&node).has("ok", "agent-tls", "");
        with(&["--probe"]).has_no_failure().has("ok", "agent-tls", "");
        let manifest = pod("p", json!({"restartPolicy": "Never", "containers": [{"sh": "echo hi"}]})).to_string();
        assert!(machine.run_with(&manifest, &access).success().stdout.contains("hi"));
    });
    machine.check("a certificate of another CA is refused", || {
        let other = machine.write("other.crt", other.pem());
        let _agent = start_agent(json!({"LIBPROCESS_SSL_ENABLED": "1", "LIBPROCESS_SSL_CA_FILE": other}));
        with(&node).has("failure", "agent-tls", "not signed by a CA that was given");
    });
    machine.check("executors with no TLS are reported", || {
        let _agent = start_agent(json!({}));
        with(&[]).has("failure", "agent-tls", "LIBPROCESS_SSL_ENABLED");
    });
}

use std::ffi::OsString;

use clap::FromArgMatches;

use super::*;
use crate::settings_file::add_flags_from_file;

fn configz(flags: &str, file: &str) -> Result<BTreeMap<String, String>, String> {
    Ok(options::configz(&parse(flags, file)?))
}

fn parse(flags: &str, file: &str) -> Result<ArgMatches, String> {
    let path = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&path, file).unwrap();
    let line = format!("mesolet scheduler --settings {} {flags}", path.path().display());
    let program = crate::flags::command::<crate::Cli>();
    let args = add_flags_from_file(&program, line.split_whitespace().map(OsString::from).collect())
        .map_err(|error| format!("{error:#}"))?;
    let matches = program.try_get_matches_from(args).map_err(|error| error.to_string())?;
    Ok(matches.subcommand_matches("scheduler").unwrap().clone())
}

fn assert_has(settings: &BTreeMap<String, String>, expected: &[(&str, &str)]) {
    for (name, value) in expected {
        assert_eq!(settings.get(*name).map(String::as_str), Some(*value), "{name}");
    }
}

#[test]
fn the_file_gives_what_the_command_line_does_not() {
    let file = "master: zk://user:hunter2@a:2181/mesos\npods: /p\nrole: file\nuse_gpu_agents: true\nprofiling: false\n\
                    log-level: debug\nkubelet:\n  cluster-dns: [10.0.0.1, 10.0.0.2]\n  oom-score-adj: -5\n";
    let settings = configz("--role=line", file).unwrap();
    assert_has(&settings, &[("master", "zk://a:2181/mesos"), ("role", "line"), ("use-gpu-agents", "true")]);
    assert_has(&settings, &[("profiling", "false"), ("cluster-dns", "10.0.0.1,10.0.0.2"), ("oom-score-adj", "-5")]);
    for empty in ["", "# nothing\n", "kubelet:\n"] {
        configz("--master m --pods /p", empty).unwrap();
    }
}

#[test]
fn a_bad_setting_is_named() {
    for (file, expected) in [
        ("kubelet: {maxPods: 7}", "kubelet.maxPods: there is no such setting; did you mean max-pods?"),
        ("kubelet: {max-pods: many}", "kubelet.max-pods: invalid value 'many'"),
        ("role: [[a]]", "role: give a value"),
        ("kublet: {}", "did you mean kubelet?"),
        ("api_servers: a", "there is no such setting"),
    ] {
        let error = configz("--master m --pods /p", file).unwrap_err();
        assert!(error.starts_with("--settings /") && error.contains(expected), "{error}");
    }
}

#[test]
fn the_earlier_projects_flags_that_mean_the_same_are_taken() {
    let flags = "--mesos_master=m:5050 --mesos-user root --mesos-framework-roles *,web --mesos-executor-cpus=0.25 \
                     --mesos-executor-mem=256 --failover-timeout 3600 --static-pods-config /s --default-container-mem-limit=32 \
                     --default-container-cpu-limit=0.5 --mesos-authentication-principal=p --mesos-authentication-secret-file=/f \
                     --executor-run-proxy=false --contain-pod-resources";
    let matches = parse(flags, "").unwrap();
    let mut settings = options::configz(&matches);
    let options = Options::from_arg_matches(&matches).unwrap();
    let mut policy = mesolet_scheduler::Policy::default();
    options.earlier.apply(&mut policy, &mut settings);
    assert_has(&settings, &[("master", "m:5050"), ("executor-memory", "256Mi"), ("static-pods", "/s")]);
    assert_has(&settings, &[("default-memory", "32Mi"), ("run-proxy", "false"), ("contain-pods", "true")]);
    assert_has(&settings, &[("role", "web")]);
    assert_eq!((policy.executor_mem.0, policy.default_requests.memory.0), (256, 32 << 20));
    assert_eq!(options.failover_timeout.as_secs(), 3600);
}

#[test]
fn the_command_line_overrides_an_earlier_flag_in_the_file() {
    let settings = configz("--pods /p --executor-memory=64Mi", "mesos_master: m\nmesos-executor-mem: 256").unwrap();
    assert_has(&settings, &[("master", "m"), ("executor-memory", "64Mi")]);
    assert!(!settings.contains_key("mesos-executor-mem"));
}

#[test]
fn an_earlier_flag_that_cannot_be_honoured_is_refused() {
    for (flag, advice) in [
        ("--api-servers=a", "unexpected argument"),
        ("--mesos-user=me", "root"),
        ("--mesos-framework-roles=a,b", "one role"),
    ] {
        assert!(configz(flag, "").unwrap_err().contains(advice), "{flag}");
    }
}

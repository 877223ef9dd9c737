//! The scheduler's settings, from the command line, the environment and the file of `--settings`, in that order.
//!
//! The file's entries become flags, so one parser checks them all.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use serde_json::Value;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// The command line as `program` can parse it: with the flags that the file adds.
pub(crate) fn complete(program: &Command, args: Vec<OsString>) -> anyhow::Result<Vec<OsString>> {
    ["scheduler", "doctor"].into_iter().try_fold(args, |args, name| complete_for(name, program, args))
}

fn complete_for(name: &str, program: &Command, mut args: Vec<OsString>) -> anyhow::Result<Vec<OsString>> {
    let lenient = |args: &[OsString]| program.clone().ignore_errors(true).try_get_matches_from(args).ok();
    let is_scheduler = |args: &[OsString]| lenient(args).is_some_and(|it| it.subcommand_name() == Some(name));
    // Other commands do not pay for a second parse.
    let named = args.iter().position(|arg| arg == name).filter(|&at| is_scheduler(&args[..=at]));
    let (Some(at), Some(scheduler)) = (named, program.find_subcommand(name)) else { return Ok(args) };

    let matches = lenient(&args);
    let Some(given) = matches.as_ref().and_then(|matches| matches.subcommand_matches(name)) else {
        return Ok(args);
    };
    if let Some(path) = given.get_one::<PathBuf>("settings") {
        let known: Vec<&Arg> = scheduler.get_arguments().chain(program.get_arguments()).collect();
        let more = read(path).and_then(|text| flags_in(&text, &known, given));
        let more = more.with_context(|| format!("--settings {}", path.display()))?;
        // Before the command line's flags, which override them.
        args.splice(at + 1..at + 1, more.into_iter().map(OsString::from));
    }
    Ok(args)
}

fn read(path: &Path) -> anyhow::Result<String> {
    let mut text = String::new();
    if std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)? as u64 > MAX_FILE_BYTES {
        bail!("it is larger than {MAX_FILE_BYTES} bytes");
    }
    Ok(text)
}

/// The section `kubelet` only groups the flags that go to executors.
fn flags_in(text: &str, known: &[&Arg], given: &ArgMatches) -> anyhow::Result<Vec<String>> {
    let file: Option<BTreeMap<String, Value>> = serde_saphyr::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| anyhow!(error.render_with_formatter(&serde_saphyr::UserMessageFormatter)))?;
    let mut file = file.unwrap_or_default();
    let kubelet: Option<BTreeMap<String, Value>> = serde_json::from_value(file.remove("kubelet").unwrap_or_default())
        .context("kubelet: give flags and their values")?;
    let in_section = kubelet.into_iter().flatten().map(|entry| ("kubelet.", entry));
    let mut flags = Vec::new();
    for (section, (key, value)) in file.into_iter().map(|entry| ("", entry)).chain(in_section) {
        let entry = || {
            let mut flags = Vec::new();
            let name = key.replace('_', "-");
            let has_name = |flag: &&&Arg| {
                flag.get_long() == Some(&name) || flag.get_all_aliases().is_some_and(|it| it.contains(&name.as_str()))
            };
            let flag = known.iter().find(has_name).ok_or_else(|| unknown(&name, known))?;
            for value in spell(&value)? {
                let written = as_flag(flag, &name, &value)?;
                if given.value_source(flag.get_id().as_str()).is_none_or(|source| source == ValueSource::DefaultValue) {
                    flags.extend(written);
                }
            }
            anyhow::Ok(flags)
        };
        flags.extend(entry().with_context(|| format!("{section}{key}"))?);
    }
    Ok(flags)
}

/// A list repeats its flag, and a map is `key=value,key=value`.
fn spell(value: &Value) -> anyhow::Result<Vec<String>> {
    let scalar = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Bool(_) | Value::Number(_) => Ok(value.to_string()),
        _ => Err(anyhow!("give a value, a list of values, or a map of them")),
    };
    match value {
        Value::Array(items) => items.iter().map(scalar).collect(),
        Value::Object(entries) => {
            let pairs = entries.iter().map(|(key, value)| Ok(format!("{key}={}", scalar(value)?)));
            Ok(vec![pairs.collect::<anyhow::Result<Vec<_>>>()?.join(",")])
        }
        other => Ok(vec![scalar(other)?]),
    }
}

/// Checks the value here, where the error can name the file's entry.
fn as_flag(flag: &Arg, name: &str, value: &str) -> anyhow::Result<Option<String>> {
    if !flag.get_action().takes_values() {
        return Ok(value.parse::<bool>().context("give true or false")?.then(|| format!("--{name}")));
    }
    let written = format!("--{name}={value}");
    let alone = Arg::new("VALUE").long(name.to_owned()).value_parser(flag.get_value_parser().clone());
    let alone = Command::new("").no_binary_name(true).arg(alone.value_delimiter(flag.get_value_delimiter()));
    match alone.try_get_matches_from([&written]) {
        Ok(_) => Ok(Some(written)),
        Err(error) => bail!("{}", error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ")),
    }
}

fn unknown(name: &str, known: &[&Arg]) -> anyhow::Error {
    let likeness = |other: &&str| (strsim::jaro(&name.to_lowercase(), other) * 1000.0) as u32;
    let names = known.iter().filter_map(|flag| flag.get_long()).chain(["kubelet"]);
    match names.max_by_key(likeness).filter(|nearest| likeness(nearest) > 800) {
        Some(nearest) => anyhow!("there is no such setting; did you mean {nearest}?"),
        None => anyhow!("there is no such setting; `mesolet scheduler --help` lists them"),
    }
}

/// Every flag that has a value, for `/configz`. Secrets are given only as the names of files, or inside URLs, which
/// lose them here.
#[derive(Default)]
pub(super) struct InForce(pub(super) BTreeMap<String, String>);

impl Args for InForce {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl FromArgMatches for InForce {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let command = super::Options::augment_args(Command::new("scheduler"));
        let values = command.get_arguments().filter_map(|flag| {
            let values =
                matches.get_raw(flag.get_id().as_str())?.map(|value| without_password(&value.to_string_lossy()));
            Some((flag.get_long()?.to_owned(), values.collect::<Vec<_>>().join(",")))
        });
        let mut values = BTreeMap::from_iter(values);
        // The role may have been given as the earlier scheduler's list.
        values.extend(matches.get_one::<String>("role").map(|role| ("role".to_owned(), role.clone())));
        Ok(Self(values))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|newer| *self = newer)
    }
}

fn without_password(value: &str) -> String {
    let parts = value.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?.1)));
    parts.map_or_else(|| value.to_owned(), |(scheme, rest)| format!("{scheme}://{rest}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_force(flags: &str, file: &str) -> Result<BTreeMap<String, String>, String> {
        Ok(InForce::from_arg_matches(&parse(flags, file)?).unwrap().0)
    }

    fn parse(flags: &str, file: &str) -> Result<ArgMatches, String> {
        let path = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&path, file).unwrap();
        let line = format!("mesolet scheduler --settings {} {flags}", path.path().display());
        let program = crate::flags::command::<crate::Cli>();
        let args = complete(&program, line.split_whitespace().map(OsString::from).collect())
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
        let settings = in_force("--role=line", file).unwrap();
        assert_has(&settings, &[("master", "zk://a:2181/mesos"), ("role", "line"), ("use-gpu-agents", "true")]);
        assert_has(&settings, &[("profiling", "false"), ("cluster-dns", "10.0.0.1,10.0.0.2"), ("oom-score-adj", "-5")]);
        for empty in ["", "# nothing\n", "kubelet:\n"] {
            in_force("--master m --pods /p", empty).unwrap();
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
            let error = in_force("--master m --pods /p", file).unwrap_err();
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
        let mut settings = InForce::from_arg_matches(&matches).unwrap().0;
        let options = super::super::Options::from_arg_matches(&matches).unwrap();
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
        let settings =
            in_force("--pods /p --executor-memory=64Mi", "mesos_master: m\nmesos-executor-mem: 256").unwrap();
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
            assert!(in_force(flag, "").unwrap_err().contains(advice), "{flag}");
        }
    }
}

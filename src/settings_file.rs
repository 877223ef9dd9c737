//! The scheduler's settings, from the command line, the environment and the file of `--settings`, in that order.
//!
//! The file's entries become flags, so one parser checks them all.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};
use serde_json::Value;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// The command line as `program` can parse it: with the flags that the file adds.
pub(crate) fn add_flags_from_file(program: &Command, mut args: Vec<OsString>) -> anyhow::Result<Vec<OsString>> {
    let lenient = |args: &[OsString]| program.clone().ignore_errors(true).try_get_matches_from(args).ok();
    for name in ["scheduler", "doctor"] {
        // Skip the extra parse for the commands that have no `--settings`.
        if let Some(at) = args.iter().position(|arg| arg == name)
            && lenient(&args[..=at]).is_some_and(|it| it.subcommand_name() == Some(name))
            && let Some((command, matches)) = program.find_subcommand(name).zip(lenient(&args))
            && let Some(given) = matches.subcommand_matches(name)
            && let Some(path) = given.get_one::<PathBuf>("settings")
        {
            let known: Vec<&Arg> = command.get_arguments().chain(program.get_arguments()).collect();
            let more = read(path).and_then(|text| flags_in(&text, &known, given));
            let more = more.with_context(|| format!("--settings {}", path.display()))?;
            // Before the command line's flags, which override them.
            args.splice(at + 1..at + 1, more.into_iter().map(OsString::from));
        }
    }
    Ok(args)
}

fn read(path: &Path) -> anyhow::Result<String> {
    let mut text = String::new();
    let length = std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)?;
    anyhow::ensure!(length as u64 <= MAX_FILE_BYTES, "it is larger than {MAX_FILE_BYTES} bytes");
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
        let mut add_entry = || {
            let name = key.replace('_', "-");
            let has_name = |flag: &&&Arg| {
                flag.get_long() == Some(&name) || flag.get_all_aliases().is_some_and(|it| it.contains(&name.as_str()))
            };
            let flag = known.iter().find(has_name).ok_or_else(|| unknown(&name, known))?;
            for value in flag_values(&value)? {
                let written = as_flag(flag, &name, &value)?;
                if given.value_source(flag.get_id().as_str()).is_none_or(|source| source == ValueSource::DefaultValue) {
                    flags.extend(written);
                }
            }
            anyhow::Ok(())
        };
        add_entry().with_context(|| format!("{section}{key}"))?;
    }
    Ok(flags)
}

/// A list repeats its flag, and a map is `key=value,key=value`.
fn flag_values(value: &Value) -> anyhow::Result<Vec<String>> {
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
    let similarity = |other: &&str| (strsim::jaro(&name.to_lowercase(), other) * 1000.0) as u32;
    let names = known.iter().filter_map(|flag| flag.get_long()).chain(["kubelet"]);
    match names.max_by_key(similarity).filter(|nearest| similarity(nearest) > 800) {
        Some(nearest) => anyhow!("there is no such setting; did you mean {nearest}?"),
        None => anyhow!("there is no such setting; `mesolet scheduler --help` lists them"),
    }
}

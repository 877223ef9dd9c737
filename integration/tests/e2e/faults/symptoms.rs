//! What an operator would have seen of a fault: warnings in mesolet's logs, and events.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::testbed::Testbed;

const WIDTH: usize = 220;
/// Lines count as duplicates if their first characters, this many and ignoring digits, are the same.
const PREFIX_LENGTH: usize = 48;

pub(super) struct Symptoms {
    lengths: BTreeMap<PathBuf, usize>,
    began: String,
}

impl Symptoms {
    pub(super) fn from_now(testbed: &Testbed) -> Self {
        let length = |file: PathBuf| (file.clone(), file.metadata().map_or(0, |it| it.len() as usize));
        Self { lengths: own_logs(testbed).map(length).collect(), began: format!("{:.0}", jiff::Timestamp::now()) }
    }

    /// One indented line for each warning or event.
    pub(super) fn since(&self, testbed: &Testbed) -> String {
        let mut lines = Vec::new();
        for file in own_logs(testbed) {
            let (bytes, who) =
                (fs::read(&file).unwrap(), if file.ends_with("stderr") { "executor" } else { "scheduler" });
            let new = String::from_utf8_lossy(bytes.get(self.lengths.get(&file).map_or(0, |it| *it)..).unwrap_or(&[]));
            let warnings = new.lines().filter_map(|line| line.split_once(" WARN ").or(line.split_once(" ERROR ")));
            lines.extend(warnings.map(|(_, text)| format!("{who}: {text}")));
        }
        let is_new_warning = |event: &&Value| {
            event["lastTimestamp"].as_str().is_some_and(|time| time >= self.began.as_str())
                && (event["type"] == "Warning" || event["involvedObject"]["kind"] == "Node")
        };
        for event in testbed.api.list("events").unwrap_or_default().iter().filter(is_new_warning) {
            lines.push(format!("event: {} {} {}", event["reason"], event["involvedObject"]["name"], event["message"]));
        }
        let mut distinct = BTreeMap::new();
        for line in lines {
            let key = String::from_iter(line.chars().filter(|it| !it.is_ascii_digit()).take(PREFIX_LENGTH));
            distinct.entry(key).or_insert(line);
        }
        distinct.values().map(|line| format!("\n    {line:.WIDTH$}")).collect()
    }
}

fn own_logs(testbed: &Testbed) -> impl Iterator<Item = PathBuf> {
    let all = log_files(&testbed.cluster.dir().join("hosts"));
    all.into_iter().filter(|file| file.ends_with("stderr") || file.ends_with("scheduler.log"))
}

/// The log files of every part and executor.
pub(super) fn log_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.file_type().is_ok_and(|it| it.is_dir()) && !path.ends_with("var") {
            files.extend(log_files(&path));
        } else if path.ends_with("stderr") || path.extension().is_some_and(|it| it == "log") {
            files.push(path);
        }
    }
    files
}

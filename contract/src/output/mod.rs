//! A task's output in the sandbox, for a scheduler with no API server: what its containers write, its events and the
//! progress of its pulls, in one order.
//!
//! The task's [`directory`] holds numbered segments, each a sequence of records. Once there are too many the oldest is
//! removed, and [`OLDEST_SEGMENT_FILE`] then holds the number of the first that is left.
//!
//! A record is a line `KIND LENGTH [WORD…]`, then that many bytes and a newline, so a file stays legible in Mesos's UI.
//! A [`Reader`] follows the segments through any means of reading a piece of a file.

mod reader;

use mesolet_pod::Bytes;
pub use reader::Reader;
use serde::{Deserialize, Serialize};

use crate::{Error, TaskId};

/// The most bytes that the agent's `READ_FILE` returns in one call. No record is longer.
pub const MAX_READ_BYTES: usize = 64 << 10;
/// The directory, in the sandbox, of every task's [`directory`].
pub const ROOT: &str = "output";
pub const OLDEST_SEGMENT_FILE: &str = "oldest";
const NAME_IN_ERRORS: &str = "the task's output";
const VERSION: u32 = 1;
/// Leaves room in a [`MAX_READ_BYTES`] for the record's header line.
const LONGEST_BODY: usize = MAX_READ_BYTES / 2;

/// Relative to the sandbox.
pub fn directory(task: &TaskId) -> String {
    format!("{ROOT}/{task}")
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// Any bytes: a line with its newline, or a part of one.
    #[serde(skip)]
    Output { container: String, attempt: u32, stderr: bool, time_nanos: i64, bytes: Vec<u8> },
    /// A Kubernetes event about the pod, or about one of its containers.
    Event { container: Option<String>, warning: bool, reason: String, message: String },
    /// `total` grows as layers become known.
    Pull { image: String, done: Bytes, total: Bytes },
    /// Something is missing here: it was removed before it was read, or could not be written.
    Skipped,
    /// The output is complete.
    End,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// Opens a segment.
    Start,
    Entry(Entry),
    /// Closes a segment. The output continues in the next one.
    Next,
}

impl Record {
    /// Long output becomes several records, and any other entry that is too long becomes [`Entry::Skipped`].
    pub fn encode(&self, into: &mut Vec<u8>) {
        match self {
            Self::Start => frame("mesolet-output", &format!(" {VERSION}"), &[], into),
            Self::Next => frame("next", "", &[], into),
            Self::Entry(Entry::Output { container, attempt, stderr, time_nanos, bytes }) => {
                let words = format!(" {container} {attempt} {time_nanos}");
                for part in bytes.chunks(LONGEST_BODY) {
                    frame(if *stderr { "stderr" } else { "stdout" }, &words, part, into);
                }
            }
            Self::Entry(entry) => match serde_json::to_vec(entry) {
                Ok(body) if body.len() <= LONGEST_BODY => frame("note", "", &body, into),
                _ => Self::Entry(Entry::Skipped).encode(into),
            },
        }
    }
}

fn frame(kind: &str, words: &str, body: &[u8], into: &mut Vec<u8>) {
    into.extend_from_slice(format!("{kind} {}{words}\n", body.len()).as_bytes());
    into.extend_from_slice(body);
    into.push(b'\n');
}

/// The whole records that `bytes` begins with, and how many bytes they take. Unknown kinds are skipped.
pub fn decode(bytes: &[u8]) -> Result<(Vec<Record>, usize), Error> {
    let malformed = || Error::Malformed { what: NAME_IN_ERRORS, cause: "a record is damaged".to_owned() };
    let (mut records, mut rest) = (Vec::new(), bytes);
    while let Some(end) = rest.iter().position(|byte| *byte == b'\n') {
        let words: Vec<&str> = str::from_utf8(&rest[..end]).map_err(|_| malformed())?.split(' ').collect();
        let length = words.get(1).and_then(|word| word.parse::<usize>().ok()).filter(|length| *length <= LONGEST_BODY);
        let whole = end + 1 + length.ok_or_else(malformed)? + 1;
        let Some(body) = rest.get(end + 1..whole) else { break };
        let body = body.strip_suffix(b"\n").ok_or_else(malformed)?;
        records.extend(match words[..] {
            ["mesolet-output", _, version, ..] => match version.parse().map_err(|_| malformed())? {
                VERSION => Some(Record::Start),
                version => return Err(Error::Version { what: NAME_IN_ERRORS, version }),
            },
            [stream @ ("stdout" | "stderr"), _, container, attempt, time, ..] => Some(Record::Entry(Entry::Output {
                container: container.to_owned(),
                attempt: attempt.parse().map_err(|_| malformed())?,
                stderr: stream == "stderr",
                time_nanos: time.parse().map_err(|_| malformed())?,
                bytes: body.to_vec(),
            })),
            ["note", ..] => serde_json::from_slice(body).ok().map(Record::Entry),
            ["next", ..] => Some(Record::Next),
            _ => None,
        });
        rest = &rest[whole..];
    }
    if rest.len() >= MAX_READ_BYTES { Err(malformed()) } else { Ok((records, bytes.len() - rest.len())) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &[u8] = b"mesolet-output 0 1\n\n\
        note 47\n{\"pull\":{\"image\":\"nginx\",\"done\":10,\"total\":20}}\n\
        note 80\n{\"event\":{\"container\":\"main\",\"warning\":false,\"reason\":\"Started\",\"message\":\"ok\"}}\n\
        stdout 3 main 0 1700000000000000001\nhi\n\n\
        stderr 2 main 1 1700000000000000002\n\xff\0\n\
        note 9\n\"skipped\"\n\
        note 5\n\"end\"\n\
        next 0\n\n";

    #[test]
    fn version_1_reads_and_is_what_is_written() {
        let (records, used) = decode(VERSION_1).unwrap();
        assert_eq!((records.len(), used), (8, VERSION_1.len()));
        let mut written = Vec::new();
        records.iter().for_each(|record| record.encode(&mut written));
        assert_eq!(written, VERSION_1);
    }

    #[test]
    fn a_file_cut_at_any_byte_reads_up_to_its_last_whole_record() {
        for cut in 0..VERSION_1.len() {
            let (mut records, used) = decode(&VERSION_1[..cut]).unwrap();
            records.extend(decode(&VERSION_1[used..]).unwrap().0);
            assert_eq!(records, decode(VERSION_1).unwrap().0);
        }
    }

    #[test]
    fn new_kinds_are_passed_over_but_damage_and_a_new_version_are_errors() {
        assert_eq!(decode(b"later 1 x\n?\nnote 3\n\"a\"\nnext 0\n\n").unwrap().0, [Record::Next]);
        assert_eq!(decode(b"mesolet-output 0 2\n\n"), Err(Error::Version { what: NAME_IN_ERRORS, version: 2 }));
        for damaged in [&b"note\n"[..], b"note 99999999\n", b"note 1\nab", &[0; MAX_READ_BYTES]] {
            assert!(matches!(decode(damaged), Err(Error::Malformed { .. })));
        }
    }
}

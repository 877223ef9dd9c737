//! A task's output in the sandbox, for a scheduler with no API server: what its containers write, its events and the
//! progress of its pulls, in one order.
//!
//! The task's [`directory`] holds numbered segments, each a sequence of records. Once there are too many the oldest is
//! removed, and the file [`OLDEST`] then holds the number of the first that is left.
//!
//! - `record`: one record's bytes.
//! - `reader`: follows the segments through any means of reading a piece of a file.

mod reader;
mod record;

use mesolet_pod::Bytes;
pub use reader::Reader;
pub use record::{Record, decode};
use serde::{Deserialize, Serialize};

use crate::TaskId;

/// What `READ_FILE` returns at most. No record is longer.
pub const PIECE: usize = 64 << 10;
/// The directory, in the sandbox, of every task's [`directory`].
pub const ROOT: &str = "output";
pub const OLDEST: &str = "oldest";

/// Relative to the sandbox.
pub fn directory(task: &TaskId) -> String {
    format!("{ROOT}/{task}")
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// Any bytes: a line with its newline, or a part of one.
    #[serde(skip)]
    Output {
        container: String,
        attempt: u32,
        stderr: bool,
        time_nanos: i64,
        bytes: Vec<u8>,
    },
    Event {
        container: Option<String>,
        warning: bool,
        reason: String,
        message: String,
    },
    /// `total` grows as layers become known.
    Pull {
        image: String,
        done: Bytes,
        total: Bytes,
    },
    /// Something is missing here: it was removed before it was read, or could not be written.
    Skipped,
    End,
}

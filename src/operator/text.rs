//! Columns, colours and ages, for standard output.

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use jiff::Timestamp;
use mesolet_pod::printable;
use mesolet_scheduler::operator::State;

use crate::progress::colours_are_welcome;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ink {
    Plain,
    Faint,
    Bold,
    Good,
    Doubtful,
    Bad,
}

impl Ink {
    pub(crate) fn of(state: State) -> Self {
        match state {
            State::Unreachable | State::Failing | State::Failed => Self::Bad,
            State::Pending | State::Unready => Self::Doubtful,
            State::Running | State::Succeeded => Self::Good,
            State::Starting | State::Stopping | State::Unknown => Self::Plain,
        }
    }

    /// Whatever `text` holds stays on its line.
    pub(crate) fn paint(self, text: &str) -> String {
        static COLOURED: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal() && colours_are_welcome());
        let code = match self {
            Self::Plain => None,
            Self::Faint => Some("2"),
            Self::Bold => Some("1"),
            Self::Good => Some("32"),
            Self::Doubtful => Some("33"),
            Self::Bad => Some("31"),
        };
        let text = printable(text);
        code.filter(|_| *COLOURED).map_or_else(|| text.to_string(), |code| format!("\x1b[{code}m{text}\x1b[0m"))
    }
}

pub(crate) fn is_screen() -> bool {
    io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|it| it != "dumb")
}

pub(crate) type Row = Vec<(Ink, String)>;

pub(crate) fn heading(names: &[&str]) -> Row {
    names.iter().map(|name| (Ink::Faint, (*name).to_owned())).collect()
}

/// Each column but the last is as wide as its widest cell.
pub(crate) fn columns(rows: &[Row]) -> String {
    let width = |text: &str| printable(text).chars().count();
    let widest = |column: usize| rows.iter().filter_map(|row| Some(width(&row.get(column)?.1))).max().unwrap_or(0);
    let widths = Vec::from_iter((0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(widest));
    let line = |row: &Row| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|((ink, text), widest)| ink.paint(text) + &" ".repeat(widest - width(text) + 2));
        String::from_iter(cells).trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// In its two largest units.
pub(crate) fn age(since: Timestamp, now: Timestamp) -> String {
    match now.duration_since(since).as_secs().max(0) {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d{}h", seconds / 86_400, seconds % 86_400 / 3600),
    }
}

/// Returns whether anybody still reads it.
pub(crate) fn show(text: &str) -> io::Result<bool> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true),
    }
}

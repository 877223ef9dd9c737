//! Columns, colours and ages, for standard output.

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use jiff::Timestamp;
use mesolet_console::report::PodHealth;
use mesolet_pod::printable;

use crate::progress::colours_allowed;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Style {
    Plain,
    Faint,
    Bold,
    Good,
    Warning,
    Bad,
}

impl Style {
    pub(crate) fn of(state: PodHealth) -> Self {
        match state {
            PodHealth::Unreachable | PodHealth::Failing | PodHealth::Failed => Self::Bad,
            PodHealth::Pending | PodHealth::Unready => Self::Warning,
            PodHealth::Running | PodHealth::Succeeded => Self::Good,
            PodHealth::Starting | PodHealth::Stopping | PodHealth::Unknown => Self::Plain,
        }
    }

    /// Escapes control characters, so that `text` cannot leave its line or steer the terminal.
    pub(crate) fn paint(self, text: &str) -> String {
        static COLOURED: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal() && colours_allowed());
        let code = match self {
            Self::Plain => None,
            Self::Faint => Some("2"),
            Self::Bold => Some("1"),
            Self::Good => Some("32"),
            Self::Warning => Some("33"),
            Self::Bad => Some("31"),
        };
        let text = printable(text);
        code.filter(|_| *COLOURED).map_or_else(|| text.to_string(), |code| format!("\x1b[{code}m{text}\x1b[0m"))
    }
}

pub(crate) fn is_screen() -> bool {
    io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|it| it != "dumb")
}

pub(crate) type Row = Vec<(Style, String)>;

/// A row of a name and a value.
pub(crate) fn field(name: &str, style: Style, value: impl Into<String>) -> Row {
    vec![(Style::Bold, name.to_owned()), (style, value.into())]
}

pub(crate) fn table(names: &[&str], rows: impl Iterator<Item = Row>) -> String {
    let heading = names.iter().map(|name| (Style::Faint, (*name).to_owned())).collect();
    columns(&Vec::from_iter([heading].into_iter().chain(rows)))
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
            .map(|((style, text), widest)| style.paint(text) + &" ".repeat(widest - width(text) + 2));
        String::from_iter(cells).trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// The time between the two, in its two largest units.
pub(crate) fn age(since: Timestamp, now: Timestamp) -> String {
    match now.duration_since(since).as_secs().max(0) {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d{}h", seconds / 86_400, seconds % 86_400 / 3600),
    }
}

/// Returns false if the reader has closed the pipe, as `head` does. That is not an error.
pub(crate) fn write(mut out: impl Write, text: &str) -> io::Result<bool> {
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true),
    }
}

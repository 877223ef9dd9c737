//! Text for a terminal: colours, columns and ages for standard output, and lines of progress on standard error.

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use jiff::Timestamp;
use mesolet_console::report::PodHealth;
use mesolet_pod::printable;

/// Each value is the style's ANSI code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Style {
    Plain = 0,
    Bold = 1,
    Faint = 2,
    Bad = 31,
    Good = 32,
    Warning = 33,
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
        static COLOURED: LazyLock<bool> = LazyLock::new(|| has_colours(io::stdout()));
        let text = printable(text);
        if *COLOURED && self != Self::Plain { format!("\x1b[{}m{text}\x1b[0m", self as u8) } else { text.into_owned() }
    }
}

pub(crate) type Row = Vec<(Style, String)>;

pub(crate) fn plain(text: impl ToString) -> (Style, String) {
    (Style::Plain, text.to_string())
}

/// A row of a name and a value.
pub(crate) fn field(name: &str, value: (Style, String)) -> Row {
    vec![(Style::Bold, name.to_owned()), value]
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
    let pad = |(style, text): &(Style, String), room: usize| style.paint(text) + &" ".repeat(room - width(text) + 2);
    let line = |row: &Row| String::from_iter(row.iter().zip(&widths).map(|(cell, widest)| pad(cell, *widest)));
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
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

/// Each value is the ANSI code of the label's colour.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LineKind {
    Step = 32,
    Note = 36,
    Warning = 33,
    Error = 31,
}

impl LineKind {
    pub(crate) fn paint(self, label: &str, coloured: bool) -> String {
        if coloured { format!("\x1b[1;{}m{label}\x1b[0m", self as u8) } else { label.to_owned() }
    }
}

pub(crate) fn is_screen(stream: impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|it| it != "dumb")
}

pub(crate) fn has_colours(stream: impl IsTerminal) -> bool {
    is_screen(stream) && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty())
}

/// Prints one line to stderr, with control characters in `text` escaped.
pub(crate) fn print_progress(kind: LineKind, label: &str, text: &str) {
    static COLOURED: LazyLock<bool> = LazyLock::new(|| has_colours(io::stderr()));
    let label = kind.paint(&format!("{label:>8}"), *COLOURED);
    // If stderr is closed, there is nowhere to report that.
    _ = io::stderr().write_all(format!("{label} {}\n", printable(text.trim_end())).as_bytes());
}

pub(crate) fn error(text: impl ToString) {
    print_progress(LineKind::Error, "error", &text.to_string());
}

//! Lines of progress on standard error, and whether any output may have colours.

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use mesolet_pod::printable;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LineKind {
    Step,
    Note,
    Warning,
    Error,
}

pub(crate) fn colours_allowed() -> bool {
    std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty())
        && std::env::var_os("TERM").is_none_or(|it| it != "dumb")
}

/// Prints one line to stderr, with control characters in `text` escaped.
pub(crate) fn print_progress(kind: LineKind, label: &str, text: &str) {
    static COLOURED: LazyLock<bool> = LazyLock::new(|| io::stderr().is_terminal() && colours_allowed());
    let colour = match kind {
        LineKind::Step => 32,
        LineKind::Note => 36,
        LineKind::Warning => 33,
        LineKind::Error => 31,
    };
    let label = if *COLOURED { format!("\x1b[1;{colour}m{label:>8}\x1b[0m") } else { format!("{label:>8}") };
    // If stderr is closed, there is nowhere to report that.
    _ = io::stderr().write_all(format!("{label} {}\n", printable(text.trim_end())).as_bytes());
}

pub(crate) fn warning(text: impl ToString) {
    print_progress(LineKind::Warning, "warning", &text.to_string());
}

pub(crate) fn error(text: impl ToString) {
    print_progress(LineKind::Error, "error", &text.to_string());
}

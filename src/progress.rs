//! Lines of progress on standard error, and whether any output may have colours.

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use mesolet_pod::printable;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tone {
    Step,
    Note,
    Warning,
    Error,
}

pub(crate) fn colours_are_welcome() -> bool {
    std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty())
        && std::env::var_os("TERM").is_none_or(|it| it != "dumb")
}

/// One line on stderr, whatever `text` holds.
pub(crate) fn say(tone: Tone, word: &str, text: &str) {
    static COLOURED: LazyLock<bool> = LazyLock::new(|| io::stderr().is_terminal() && colours_are_welcome());
    let colour = match tone {
        Tone::Step => 32,
        Tone::Note => 36,
        Tone::Warning => 33,
        Tone::Error => 31,
    };
    let word = if *COLOURED { format!("\x1b[1;{colour}m{word:>8}\x1b[0m") } else { format!("{word:>8}") };
    // With stderr closed there is nowhere to complain.
    _ = io::stderr().write_all(format!("{word} {}\n", printable(text.trim_end())).as_bytes());
}

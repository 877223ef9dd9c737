//! `mesolet completions` and `mesolet manual`: what is made from the definitions of the flags.

mod markdown;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

#[derive(clap::Args)]
pub(crate) struct Completions {
    /// The shell
    shell: clap_complete::Shell,
}

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Write a man page for each command
    Man { directory: PathBuf },
    /// Print docs/commands.md
    Markdown,
}

fn program() -> clap::Command {
    crate::flags::command::<crate::Cli>().disable_help_subcommand(true)
}

pub(crate) fn completions(options: Completions) -> anyhow::Result<ExitCode> {
    // The generator would panic if the reader left.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut program(), "mesolet", &mut script);
    _ = io::stdout().write_all(&script);
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Man { directory } => std::fs::create_dir_all(&directory)
            .and_then(|()| clap_mangen::generate_to(program(), &directory))
            .with_context(|| format!("cannot write to {}", directory.display()))?,
        Command::Markdown => io::stdout().write_all(markdown::page(program()).as_bytes())?,
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_page_of_commands_is_current() {
        let page = super::markdown::page(super::program());
        let committed = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/commands.md")).unwrap();
        let first_difference = page.lines().zip(committed.lines()).find(|(new, old)| new != old);
        assert!(page == committed, "docs/commands.md is out of date; run `make docs`: {first_difference:#?}");
    }
}

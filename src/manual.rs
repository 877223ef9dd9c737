//! `mesolet completions` and `mesolet manual`: shell completions, man pages and the flag reference, all generated
//! from clap's definitions.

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
    /// Print docs/reference/commands.md
    Markdown,
}

pub(crate) fn completions(options: Completions, program: clap::Command) -> anyhow::Result<ExitCode> {
    // Generate into a buffer, because the generator panics if stdout is closed.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut program.disable_help_subcommand(true), "mesolet", &mut script);
    _ = io::stdout().write_all(&script);
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn run(command: Command, program: clap::Command) -> anyhow::Result<ExitCode> {
    let program = program.disable_help_subcommand(true);
    match command {
        Command::Man { directory } => std::fs::create_dir_all(&directory)
            .and_then(|()| clap_mangen::generate_to(program, &directory))
            .with_context(|| format!("cannot write to {}", directory.display()))?,
        Command::Markdown => io::stdout().write_all(markdown::page(program).as_bytes())?,
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_flag_reference_is_up_to_date() {
        let page = super::markdown::page(crate::flags::command::<crate::Cli>().disable_help_subcommand(true));
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference/commands.md");
        let committed = std::fs::read_to_string(path).unwrap();
        let first_difference = page.lines().zip(committed.lines()).find(|(new, old)| new != old);
        assert!(page == committed, "{path} is out of date; run `make docs`: {first_difference:#?}");
    }
}

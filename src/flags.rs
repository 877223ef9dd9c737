//! Parses the command line, with the spellings that every flag of every command accepts.

use anyhow::Context;
use clap::error::ErrorKind;
use clap::{Arg, ArgMatches, Args, Command, Parser};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

/// Also returns the matches of the subcommand, which have each flag as it was written.
pub(crate) fn parse<T: Parser>() -> (T, ArgMatches) {
    let command = command::<T>();
    let args = crate::settings_file::add_flags_from_file(&command, std::env::args_os().collect());
    let args = args.unwrap_or_else(|error| clap::Error::raw(ErrorKind::InvalidValue, format!("{error:#}\n")).exit());
    let mut matches = command.get_matches_from(args);
    let parsed = T::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    (parsed, matches.remove_subcommand().unwrap_or_default().1)
}

pub(crate) fn command<T: Parser>() -> Command {
    add_spellings(T::command())
}

/// A command with just the flags of `T`.
pub(crate) fn flags_of<T: Args>() -> Command {
    T::augment_args(Command::new("mesolet").no_binary_name(true))
}

pub(crate) fn user_id(text: &str) -> anyhow::Result<u32> {
    text.parse().ok().context("give the user's number, which `id -u NAME` prints")
}

/// Lets `--some-flag` also be given as `--some_flag` or `MESOLET_SOME_FLAG`.
fn add_spellings(command: Command) -> Command {
    command.mut_args(add_flag_spellings).mut_subcommands(add_spellings)
}

fn add_flag_spellings(mut flag: Arg) -> Arg {
    let Some(name) = flag.get_long().map(|long| long.replace('-', "_")) else { return flag };
    if flag.get_env().is_none() {
        flag = flag.env(format!("MESOLET_{}", name.to_uppercase())).hide_env(true);
    }
    let names = flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default());
    let underscored = Vec::from_iter(names.filter(|name| name.contains('-')).map(|name| name.replace('-', "_")));
    flag.aliases(underscored)
}

//! The spellings that every flag of every command accepts.

use clap::{Arg, Command, Parser};

pub(crate) fn parse<T: Parser>() -> T {
    let matches = widen(T::command()).get_matches();
    T::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

/// Lets `--some-flag` also be given as `--some_flag` or `MESOLET_SOME_FLAG`.
fn widen(command: Command) -> Command {
    command.mut_args(widen_flag).mut_subcommands(widen)
}

fn widen_flag(mut flag: Arg) -> Arg {
    let Some(name) = flag.get_long().map(|long| long.replace('-', "_")) else { return flag };
    if flag.get_env().is_none() {
        flag = flag.env(format!("MESOLET_{}", name.to_uppercase())).hide_env(true);
    }
    if name.contains('_') { flag.alias(name) } else { flag }
}

//! `mesolet completions` and `mesolet manual`: shell completions, man pages and the flag reference, all generated
//! from clap's definitions.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Arg, Command};

#[derive(clap::Subcommand)]
pub(crate) enum Output {
    /// Write a man page for each command
    Man { directory: PathBuf },
    /// Print docs/reference/commands.md
    Markdown,
}

pub(crate) fn completions(shell: clap_complete::Shell, program: Command) -> anyhow::Result<ExitCode> {
    // Generate into a buffer, because the generator panics if stdout is closed.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut program.disable_help_subcommand(true), "mesolet", &mut script);
    _ = io::stdout().write_all(&script);
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn run(output: Output, program: Command) -> anyhow::Result<ExitCode> {
    let program = program.disable_help_subcommand(true);
    match output {
        Output::Man { directory } => std::fs::create_dir_all(&directory)
            .and_then(|()| clap_mangen::generate_to(program, &directory))
            .with_context(|| format!("cannot write to {}", directory.display()))?,
        Output::Markdown => io::stdout().write_all(page(program).as_bytes())?,
    }
    Ok(ExitCode::SUCCESS)
}

const OPENING: &str = "\
# Commands and settings

`make docs` writes this page from the program's own definitions, and a test fails if they differ.

`--some-flag` may also be given as `--some_flag`, or as the variable `MESOLET_SOME_FLAG`. `scheduler` and `doctor` also
read flags from [a file](../operate/scheduler.md#settings). A duration is written like `90s`, `15m` or `1h30m`, and a quantity as
in Kubernetes.
";

/// The reference of commands and flags, in Markdown. A table that several commands share is printed once.
fn page(mut program: Command) -> String {
    program.build();
    let commands = leaf_commands(&program);
    let mut page = format!("{OPENING}\n| command | |\n|---|---|\n");
    for command in &commands {
        page += &format!("| {} | {} |\n", link(command), about(command));
    }
    page +=
        &format!("\nEvery command takes these:\n\n{}", table(program.get_arguments().filter(|it| it.is_global_set())));

    // For each table printed so far, a link to the command that has it.
    let mut printed = BTreeMap::new();
    for command in commands {
        let usage = command.clone().render_usage().to_string();
        let usage = usage.trim_start_matches("Usage: ");
        page += &format!("\n## {}\n\n{}.\n\n```\n{usage}\n```\n", name(command), about(command));
        let mut shared: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        for (heading, flags) in flags_by_heading(command) {
            let table = table(flags.into_iter());
            match (heading, printed.get(&(heading, table.clone()))) {
                (Some(heading), Some(first)) => shared.entry(String::clone(first)).or_default().push(heading),
                _ => {
                    page += &heading.map_or(format!("\n{table}"), |heading| format!("\n**{heading}**\n\n{table}"));
                    printed.insert((heading, table), link(command));
                }
            }
        }
        for (first, headings) in shared {
            page += &format!("\nAs for {first}: **{}**.\n", headings.join("**, **"));
        }
        page.extend(command.get_after_help().map(|text| format!("\n{}\n", escape(&text.to_string()))));
    }
    page
}

/// The visible commands that have no subcommands.
fn leaf_commands(command: &Command) -> Vec<&Command> {
    let shown = command.get_subcommands().filter(|it| !it.is_hide_set());
    shown.flat_map(|it| if it.has_subcommands() { leaf_commands(it) } else { vec![it] }).collect()
}

fn name(command: &Command) -> &str {
    command.get_bin_name().unwrap_or(command.get_name())
}

fn link(command: &Command) -> String {
    format!("[`{}`](#{})", name(command).trim_start_matches("mesolet "), name(command).replace(' ', "-"))
}

fn about(command: &Command) -> String {
    escape(&command.get_about().map(ToString::to_string).unwrap_or_default())
}

/// Groups a command's flags by their help heading. Flags with no heading come first.
fn flags_by_heading(command: &Command) -> Vec<(Option<&str>, Vec<&Arg>)> {
    let mut groups = vec![(None, Vec::new())];
    for flag in command.get_arguments().filter(|it| !it.is_hide_set() && !it.is_global_set() && it.get_id() != "help") {
        match groups.iter_mut().find(|(heading, _)| *heading == flag.get_help_heading()) {
            Some((_, flags)) => flags.push(flag),
            None => groups.push((flag.get_help_heading(), vec![flag])),
        }
    }
    groups.retain(|(_, flags)| !flags.is_empty());
    groups
}

fn table<'a>(flags: impl Iterator<Item = &'a Arg>) -> String {
    flags.fold("| flag | default | meaning |\n|---|---|---|\n".to_owned(), |table, flag| table + &row(flag))
}

fn row(flag: &Arg) -> String {
    let takes_value = flag.get_action().takes_values();
    let choices = flag.get_possible_values();
    let choices = Vec::from_iter(choices.iter().filter(|it| !it.is_hide_set()).map(|it| it.get_name()));
    let value = match flag.get_value_names().and_then(<[_]>::first) {
        Some(name) if choices.is_empty() || name == "BOOL" => name.to_string(),
        _ => choices.join("\\|"),
    };
    let short = flag.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
    let optional = flag.get_num_args().is_some_and(|count| count.min_values() == 0);
    let spelling = match flag.get_long() {
        None => value,
        Some(long) if !takes_value => format!("{short}--{long}"),
        Some(long) if optional => format!("{short}--{long}[={value}]"),
        Some(long) => format!("{short}--{long} {value}"),
    };
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    let values = Vec::from_iter(flag.get_default_values().iter().map(|it| it.to_string_lossy())).join(",");
    // A default that is described in words is written at the end of the help text, as `[default: ...]`.
    let (help, default) = match help.strip_suffix(']').and_then(|help| help.rsplit_once(" [default: ")) {
        Some((help, default)) => (help, escape(default)),
        None if takes_value && !values.is_empty() => (help.as_str(), format!("`{values}`")),
        None => (help.as_str(), String::new()),
    };
    format!("| `{spelling}` | {default} | {} |\n", escape(help))
}

/// Escapes help text for a Markdown table cell. Inside a code span, only `|` needs escaping.
fn escape(text: &str) -> String {
    let (mut escaped, mut in_code) = (String::new(), false);
    for character in text.chars() {
        in_code ^= character == '`';
        if character == '|' || !in_code && "*<[".contains(character) {
            escaped.push('\\');
        }
        escaped.push(if character == '\n' { ' ' } else { character });
    }
    escaped
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_flag_reference_is_up_to_date() {
        let page = super::page(crate::flags::command::<crate::Cli>().disable_help_subcommand(true));
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference/commands.md");
        let committed = std::fs::read_to_string(path).unwrap();
        let first_difference = page.lines().zip(committed.lines()).find(|(new, old)| new != old);
        assert!(page == committed, "{path} is out of date; run `make docs`: {first_difference:#?}");
    }
}

//! Reads a table with `iptables-save`, and removes chosen rules and chains from it, leaving the rest as they are.

use std::collections::BTreeSet;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

use crate::programs::{output, run, search_path};

/// One for each address family.
pub(crate) const PROGRAMS: [&str; 2] = ["iptables", "ip6tables"];
const SAVE_TIMEOUT: Duration = Duration::from_secs(10);

/// A rule, as `iptables-save` prints it.
#[derive(Clone, Copy)]
pub(crate) struct Rule<'a> {
    pub(crate) chain: &'a str,
    /// What follows the chain.
    pub(crate) spec: &'a str,
}

impl<'a> Rule<'a> {
    /// The chain that the rule jumps to. A chain takes no options, so it is the last word.
    pub(crate) fn target(&self) -> &'a str {
        match *Vec::from_iter(self.spec.rsplit(' ').take(2)) {
            [target, "-j" | "-g"] => target,
            _ => "",
        }
    }
}

/// A table as it was read.
pub(crate) struct SavedTable {
    program: &'static str,
    name: &'static str,
    text: String,
}

impl SavedTable {
    /// A machine that lacks the program or the table has no rules in it.
    pub(crate) async fn read(program: &'static str, name: &'static str) -> io::Result<Self> {
        let mut command = Command::new(format!("{program}-save"));
        command.args(["-t", name]).env("PATH", search_path()).stdout(Stdio::piped());
        let text = match tokio::time::timeout(SAVE_TIMEOUT, output(&mut command, "")).await? {
            Ok(output) => String::from_utf8_lossy(&output.stdout).into_owned(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            Err(error) => return Err(error),
        };
        Ok(Self { program, name, text })
    }

    pub(crate) fn chains(&self) -> impl Iterator<Item = &str> {
        self.text.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next())
    }

    pub(crate) fn rules(&self) -> impl Iterator<Item = Rule<'_>> {
        let rules = self.text.lines().filter_map(|line| line.strip_prefix("-A ")?.split_once(' '));
        rules.map(|(chain, spec)| Rule { chain, spec })
    }

    /// In one transaction. A chain that somebody else's rule still jumps to stays.
    pub(crate) async fn remove(
        &self,
        is_own_rule: impl Fn(Rule) -> bool,
        is_own_chain: impl Fn(&str) -> bool,
    ) -> io::Result<()> {
        let script = self.removal(is_own_rule, is_own_chain);
        if script.is_empty() {
            return Ok(());
        }
        let input = format!("*{}\n{script}COMMIT\n", self.name);
        run(&format!("{}-restore", self.program), &["-w", "--noflush"], &input).await
    }

    fn removal(&self, is_own_rule: impl Fn(Rule) -> bool, is_own_chain: impl Fn(&str) -> bool) -> String {
        let (own, others): (Vec<_>, Vec<_>) = self.rules().partition(|rule| is_own_rule(*rule));
        let mut chains = BTreeSet::from_iter(self.chains().filter(|chain| is_own_chain(chain)));
        while others.iter().filter(|rule| !chains.contains(rule.chain) && chains.remove(rule.target())).count() > 0 {}
        // Only a chain with rules left is flushed, so that deleting one to which a rule has just been added fails.
        let flushed = BTreeSet::from_iter(others.iter().map(|rule| rule.chain).filter(|chain| chains.contains(chain)));
        let deletions = own.iter().map(|Rule { chain, spec }| format!("-D {chain} {spec}\n"));
        let flushes = flushed.iter().map(|chain| format!("-F {chain}\n"));
        deletions.chain(flushes).chain(chains.iter().map(|chain| format!("-X {chain}\n"))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_that_anothers_rule_leads_to_stays_with_those_below_it() {
        let text = ":INPUT ACCEPT [0:0]\n:OWN-A - [0:0]\n:OWN-B - [0:0]\n:OWN-C - [0:0]\n:THEIRS - [0:0]\n\
                    -A INPUT -j OWN-A\n-A OWN-A -j OWN-B\n-A OWN-B -j OWN-C\n-A THEIRS -g OWN-B\n\
                    -A THEIRS -m comment --comment \"-j OWN-A\"\n";
        let table = SavedTable { program: "iptables", name: "filter", text: text.to_owned() };
        let script = table.removal(|rule| rule.chain == "INPUT", |chain| chain.starts_with("OWN-"));
        assert_eq!(script, "-D INPUT -j OWN-A\n-F OWN-A\n-X OWN-A\n");
    }
}

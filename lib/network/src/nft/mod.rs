//! mesolet's own nftables tables. No other table is ever changed.
//!
//! - `table`: a table as a value; [`rule`]: the parts of its rules.
//! - `diff`: the commands from one version to the next; `kernel`: what the kernel has now.

mod diff;
mod kernel;
pub(crate) mod rule;
mod table;
#[cfg(test)]
mod tests;

use std::io;
use std::process::Stdio;
use std::time::Duration;

use nftables::schema::{NfObject, Nftables};
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use self::kernel::Notifications;
pub(crate) use self::table::{Element, Rule, Set, Table};
use crate::programs;

const TIMEOUT: Duration = Duration::from_secs(60);
/// The least time between two checks, since kube-proxy may change its rules many times a second.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// If a table cannot be read, it is replaced, but only this often.
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("the program nft is not installed; install the package nftables")]
    NotInstalled,
    #[error("nft refused the rules: {0}")]
    Refused(String),
    #[error("nft did not end within {TIMEOUT:?}")]
    TimedOut,
    #[error("cannot use nftables: {0}")]
    Io(#[from] io::Error),
}

/// The tables of one owner that have certain purposes. They stay in the kernel when this is dropped.
pub(crate) struct Tables {
    tag: u16,
    purposes: &'static [&'static str],
    /// What the kernel has. `None` if that is unknown.
    applied: Option<Vec<Table>>,
    notifications: Option<Notifications>,
}

impl Tables {
    pub(crate) fn new(tag: u16, purposes: &'static [&'static str]) -> Self {
        Self { tag, purposes, applied: None, notifications: None }
    }

    /// Makes these the only tables with its purposes, in one transaction. It sends only what has changed since the last
    /// call, and runs no program if nothing has. After a failure the kernel has the tables that it had before.
    pub(crate) async fn apply(&mut self, tables: Vec<Table>) -> Result<(), Error> {
        if self.notifications.is_none() && !tables.is_empty() {
            self.notifications = Some(Notifications::subscribe()?);
        }
        // An update fails if someone has changed the tables, and then they are replaced.
        let is_updated = match self.applied.take() {
            Some(old) => run(self.updates(&old, &tables)).await.is_ok(),
            None => false,
        };
        if !is_updated {
            let is_own = |name: &str| self.purposes.iter().any(|purpose| name == self.name(purpose));
            let mut commands = deletions(is_own).await;
            commands.extend(self.updates(&[], &tables));
            run(commands).await?;
        }
        self.applied = Some(tables);
        Ok(())
    }

    /// Returns once someone has deleted or flushed a table, as a reload of the host's firewall does. The next
    /// [`Self::apply`] restores it. Cancel-safe.
    pub(crate) async fn lost(&mut self) {
        let (Some(tables), Some(notifications)) = (&self.applied, &self.notifications) else {
            return std::future::pending().await;
        };
        while self.are_intact(tables).await {
            notifications.next().await;
            sleep(CHECK_INTERVAL).await;
        }
        self.applied = None;
    }

    async fn are_intact(&self, tables: &[Table]) -> bool {
        for table in tables {
            for (name, chain) in table.chains.iter().filter(|(_, chain)| chain.hook.is_some()) {
                match kernel::rule_count(table.family, &self.name(table.purpose), name).await {
                    Ok(count) if count == chain.rules.len() => {}
                    Err(error) if error.kind() != io::ErrorKind::NotFound => {
                        sleep(PAUSE_AFTER_ERROR).await;
                        return false;
                    }
                    _ => return false,
                }
            }
        }
        true
    }

    fn updates(&self, old: &[Table], new: &[Table]) -> Vec<diff::Command> {
        let is_same = |a: &Table, b: &Table| (a.family, a.purpose) == (b.family, b.purpose);
        let removed = old.iter().filter(|old| !new.iter().any(|new| is_same(old, new)));
        let mut commands =
            Vec::from_iter(removed.flat_map(|old| diff::delete_table(old.family, &self.name(old.purpose))));
        for new in new {
            commands.extend(diff::update_table(&self.name(new.purpose), old.iter().find(|old| is_same(old, new)), new));
        }
        commands
    }

    fn name(&self, purpose: &str) -> String {
        prefix(self.tag) + purpose
    }
}

/// Removes every table of this owner.
pub(crate) async fn remove_all(tag: u16) -> Result<(), Error> {
    run(deletions(|name| name.starts_with(&prefix(tag))).await).await
}

/// Has nft and the kernel check the tables, and changes nothing.
pub(crate) async fn check(tables: &[Table]) -> Result<(), Error> {
    let commands = tables.iter().flat_map(|it| diff::update_table(&format!("mesolet-check-{}", it.purpose), None, it));
    run_with(&["--check"], commands.collect()).await
}

fn prefix(tag: u16) -> String {
    format!("mesolet-{tag:04x}-")
}

async fn deletions(is_own: impl Fn(&str) -> bool) -> Vec<diff::Command> {
    // A kernel that cannot list tables has none.
    let tables = kernel::tables().await.unwrap_or_default();
    tables
        .iter()
        .filter(|(_, name)| is_own(name))
        .flat_map(|(family, name)| diff::delete_table(*family, name))
        .collect()
}

async fn run(commands: Vec<diff::Command>) -> Result<(), Error> {
    run_with(&[], commands).await
}

async fn run_with(flags: &[&str], commands: Vec<diff::Command>) -> Result<(), Error> {
    if commands.is_empty() {
        return Ok(());
    }
    let program = programs::find_program("nft").ok_or(Error::NotInstalled)?;
    let objects = commands.into_iter().map(NfObject::CmdObject).collect();
    let input = serde_json::to_string(&Nftables { objects }).map_err(io::Error::from)?;
    let mut command = Command::new(program);
    command.args(flags).args(["--json", "--file", "-"]).stdout(Stdio::null());
    // Otherwise the changes of a killed process could follow those of the next one.
    programs::kill_with_parent(&mut command);
    let output = timeout(TIMEOUT, programs::output(&mut command, &input)).await.map_err(|_| Error::TimedOut)??;
    if output.status.success() {
        return Ok(());
    }
    let errors = String::from_utf8_lossy(&output.stderr);
    let first = errors.lines().find_map(|line| Some(line.split_once("Error: ")?.1.to_owned()));
    Err(Error::Refused(first.unwrap_or_else(|| output.status.to_string())))
}

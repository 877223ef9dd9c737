//! Finding and running the programs that are installed on the node.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Output, Stdio};
use std::time::Duration;
use std::{env, io};

use ipnet::IpNet;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Looks on `PATH`, and then in the usual directories of system programs.
pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).map(|dir| dir.join(name)).find(|path| path.is_absolute() && path.is_file())
}

pub(crate) fn search_path() -> OsString {
    let mut path = env::var_os("PATH").map_or_else(OsString::new, |mut path| {
        path.push(":");
        path
    });
    path.push("/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    path
}

/// The `iptables` program for the address family of `cidr`.
pub(crate) fn iptables(cidr: IpNet) -> &'static str {
    if cidr.addr().is_ipv4() { "iptables" } else { "ip6tables" }
}

#[derive(Debug, thiserror::Error)]
#[error("`{command}` failed: {cause}")]
pub(crate) struct CommandError {
    command: String,
    /// For a program that ran and failed, the last line of its standard error.
    cause: io::Error,
}

pub(crate) async fn run(program: &str, args: &[&str], input: &str) -> Result<(), CommandError> {
    let mut command = Command::new(program);
    command.args(args).env("PATH", search_path()).stdout(Stdio::null());
    let cause = match tokio::time::timeout(TIMEOUT, output(&mut command, input)).await {
        Ok(Ok(output)) if output.status.success() => return Ok(()),
        Ok(Ok(output)) => io::Error::other(String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or_default()),
        Ok(Err(error)) => error,
        Err(_) => io::Error::new(io::ErrorKind::TimedOut, format!("it did not end within {TIMEOUT:?}")),
    };
    Err(CommandError { command: format!("{program} {}", args.join(" ")), cause })
}

/// Runs the command with `input` on its standard input. Dropping the future kills it.
pub(crate) async fn output(command: &mut Command, input: &str) -> io::Result<Output> {
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // A program that exits before it has read its input gives the reason in its output.
        _ = stdin.write_all(input.as_bytes()).await;
    }
    child.wait_with_output().await
}

//! Finding and running the programs that are installed on the node.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

const PATIENCE: Duration = Duration::from_secs(10);

/// Looks on `PATH`, and where system programs are.
pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).map(|folder| folder.join(name)).find(|path| path.is_absolute() && path.is_file())
}

pub(crate) fn search_path() -> OsString {
    let mut path = env::var_os("PATH").map_or_else(OsString::new, |mut path| {
        path.push(":");
        path
    });
    path.push("/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    path
}

/// The error names the command, and holds the last line that it wrote.
pub(crate) async fn run(program: &str, args: &[&str], input: &str) -> Result<(), String> {
    let mut command = Command::new(program);
    command.args(args).env("PATH", search_path()).kill_on_drop(true);
    let finish = async {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // A program that stops reading says why on stderr.
            _ = stdin.write_all(input.as_bytes()).await;
        }
        child.wait_with_output().await
    };
    let cause = match tokio::time::timeout(PATIENCE, finish).await {
        Ok(Ok(output)) if output.status.success() => return Ok(()),
        Ok(Ok(output)) => String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or_default().to_owned(),
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("it did not end within {PATIENCE:?}"),
    };
    Err(format!("`{program} {}` failed: {cause}", args.join(" ")))
}

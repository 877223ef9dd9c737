//! Finding and running the programs that are installed on this machine.

use std::env;
use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::Error;

/// `make setup` installs in the first directory the programs that `PATH` lacks or has in another version. `sudo` often
/// drops the last three from `PATH`.
pub(super) fn search_path() -> String {
    format!("/usr/local/lib/mesolet/bin:{}:/usr/local/sbin:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default())
}

pub(super) fn find(name: &'static str) -> Result<PathBuf, Error> {
    let path = search_path();
    let mut candidates = env::split_paths(&path).filter(|dir| dir.is_absolute()).map(|dir| dir.join(name));
    candidates.find(|file| file.is_file()).ok_or(Error::NotInstalled(name))
}

pub(super) fn cni_plugins() -> Result<&'static str, Error> {
    let mut folders = ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"].into_iter();
    folders.find(|dir| Path::new(dir).join("bridge").exists()).ok_or(Error::NotInstalled("the CNI plugin `bridge`"))
}

pub(super) fn command(name: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(name);
    command.env("PATH", search_path()).stdin(Stdio::null());
    command
}

/// Returns the command's standard output.
pub(super) fn run(command: &mut Command) -> Result<String, Error> {
    run_with_input(command, None)
}

/// The input must fit in a pipe.
pub(super) fn run_with_input(command: &mut Command, input: Option<&str>) -> Result<String, Error> {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let line = Vec::from_iter(words.map(|word| word.to_string_lossy())).join(" ");
    let failed = |message: String| Error::Command { line: line.clone(), message };
    if input.is_some() {
        command.stdin(Stdio::piped());
    }
    let finished = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().and_then(|mut child| {
        if let Some((mut stdin, input)) = child.stdin.take().zip(input) {
            // If the command has stopped reading, its stderr explains more than this error would.
            _ = stdin.write_all(input.as_bytes());
        }
        child.wait_with_output()
    });
    let output = finished.map_err(|cause| failed(cause.to_string()))?;
    match String::from_utf8_lossy(&output.stderr).trim() {
        _ if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        "" => Err(failed(output.status.to_string())),
        stderr_text => Err(failed(stderr_text.to_owned())),
    }
}

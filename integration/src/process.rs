//! Child processes, with their output captured in files.

use std::fmt;
use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::Mutex;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::wait::wait_for;

/// A running program. Dropping it kills it, but not its children.
pub struct Process {
    name: String,
    child: Mutex<Child>,
    pid: Pid,
    logs: PathBuf,
}

#[derive(Clone, Debug)]
pub struct Output {
    /// As a shell gives it: 128 plus the signal, if one ended the program.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub(crate) fn start(command: &mut Command, logs: &Path) -> Self {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let name = Vec::from_iter(words.map(|word| word.to_string_lossy())).join(" ");
        let file = |extension| File::create(logs.with_added_extension(extension)).unwrap();
        let child = command.stdout(file("out")).stderr(file("err")).process_group(0).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start `{name}`: {error}; has `make setup` run?"));
        Self { name, pid: Pid::from_raw(child.id().cast_signed()), child: Mutex::new(child), logs: logs.to_owned() }
    }

    pub fn pid(&self) -> i32 {
        self.pid.as_raw()
    }

    /// The output so far.
    pub fn stdout(&self) -> String {
        self.read("out")
    }

    pub fn stderr(&self) -> String {
        self.read("err")
    }

    #[track_caller]
    pub fn wait_for_stdout(&self, text: &str) {
        self.wait_until(&format!("{text:?} on stdout"), || self.stdout().contains(text));
    }

    #[track_caller]
    pub fn wait_for_stderr(&self, text: &str) {
        self.wait_until(&format!("{text:?} on stderr"), || self.stderr().contains(text));
    }

    /// As [`wait_for`], but fails at once if the program exits first.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut condition: impl FnMut() -> bool) {
        let held = wait_for(&format!("{what} from `{}`", self.name), || {
            let running = self.is_running();
            if condition() { Some(true) } else { (!running).then_some(false) }
        });
        assert!(held, "`{}` ended before {what}: {}", self.name, self.wait());
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        assert!(self.is_running(), "`{}` ended before {signal}: {}", self.name, self.wait());
        kill(self.pid, signal).unwrap();
    }

    /// What Ctrl-C does in a terminal: SIGINT for the whole process group.
    #[track_caller]
    pub fn press_ctrl_c(&self) {
        assert!(self.is_running(), "`{}` ended before Ctrl-C: {}", self.name, self.wait());
        killpg(self.pid, Signal::SIGINT).unwrap();
    }

    pub fn is_running(&self) -> bool {
        self.status().is_none()
    }

    #[track_caller]
    pub fn wait(&self) -> Output {
        let status = wait_for(&format!("`{}` to exit", self.name), || self.status());
        let code = status.code().unwrap_or_else(|| 128 + status.signal().unwrap());
        Output { code, stdout: self.stdout(), stderr: self.stderr() }
    }

    fn status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().unwrap()
    }

    fn read(&self, extension: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.logs.with_added_extension(extension)).unwrap()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(child) = self.child.get_mut() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

impl Output {
    #[track_caller]
    pub fn success(self) -> Self {
        self.expect_code(0)
    }

    #[track_caller]
    pub fn expect_code(self, code: i32) -> Self {
        assert!(self.code == code, "expected exit code {code}, got {self}");
        self
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit code {}\n--- stdout\n{}--- stderr\n{}", self.code, self.stdout, self.stderr)
    }
}

//! Tells the next process what this one was working on when it crashed.
//!
//! Work runs in a scope with a name, such as a pod's UID. After [`start_recording`], a panic, a fatal signal or a
//! hang in a scope writes its name to a file. An abort and a stack overflow are fatal signals.

use std::fmt;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use libc::c_int;
use nix::sys::signal::Signal::{self, SIGABRT, SIGALRM, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, raise, sigaction};
use tokio::task::JoinHandle;
use tokio::task::futures::TaskLocalFuture;

const VERSION: &str = "1";
const MAX_NAME_LENGTH: usize = 64;
/// The file always has this size, so that writing a crash needs no room on the disk.
const BLANK: [u8; 256] = [b' '; 256];
const FATAL: [Signal; 6] = [SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE, SIGSYS];

static FILE: OnceLock<File> = OnceLock::new();
/// The previous action for each of [`FATAL`]. Rust's own handler reports a stack overflow.
static PREVIOUS_ACTIONS: OnceLock<[Option<SigAction>; FATAL.len()]> = OnceLock::new();
static CRASHED: AtomicBool = AtomicBool::new(false);
static HUNG: AtomicBool = AtomicBool::new(false);

tokio::task_local! {
    static CURRENT: ScopeName;
}

/// Padded with spaces. It is held inline, since a signal handler reads it.
#[derive(Clone, Copy)]
pub struct ScopeName([u8; MAX_NAME_LENGTH]);

impl ScopeName {
    fn new(text: &str) -> Self {
        let mut bytes = [b' '; MAX_NAME_LENGTH];
        bytes.iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from);
        Self(bytes)
    }

    fn current() -> Self {
        CURRENT.try_with(|name| *name).unwrap_or_else(|_| Self::new(""))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Crash {
    pub name: String,
    /// Such as `SIGSEGV` or `a panic at src/lib.rs:7`. A panic's message could quote a secret, and is left out.
    pub cause: String,
}

/// Runs `work` in the scope `name`, which is one word of at most 64 bytes.
pub fn scope<F: Future>(name: &str, work: F) -> TaskLocalFuture<ScopeName, F> {
    CURRENT.scope(ScopeName::new(name), work)
}

pub fn sync_scope<T>(name: &str, work: impl FnOnce() -> T) -> T {
    CURRENT.sync_scope(ScopeName::new(name), work)
}

/// The name of the caller's scope; empty if there is none.
pub fn current_scope() -> String {
    String::from_utf8_lossy(&ScopeName::current().0).trim_end().to_owned()
}

/// Wraps a future that will be spawned, so that it stays in the caller's scope.
pub fn in_current_scope<F: Future>(work: F) -> TaskLocalFuture<ScopeName, F> {
    CURRENT.scope(ScopeName::current(), work)
}

/// Like tokio's `spawn_blocking`, in the caller's scope.
pub fn spawn_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let name = ScopeName::current();
    tokio::task::spawn_blocking(move || CURRENT.sync_scope(name, work))
}

/// Returns the crash that an earlier process left at `path`, and records this process's there. Only the first call in
/// a process has any effect.
pub fn start_recording(path: &Path) -> io::Result<Option<Crash>> {
    if FILE.get().is_some() {
        return Ok(None);
    }
    let file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
    let mut stored = Vec::new();
    (&file).take(BLANK.len() as u64).read_to_end(&mut stored)?;
    file.write_all_at(&BLANK, 0)?;
    if FILE.set(file).is_ok() {
        install_handlers();
    }
    Ok(parse(&String::from_utf8_lossy(&stored)))
}

/// A watchdog: unless this is called again `within` that time, the main thread's scope is recorded as a hang. The next
/// call clears that record, so it remains only if the process is killed first.
pub fn reset_watchdog(within: Duration) {
    let Some(file) = FILE.get() else { return };
    if HUNG.swap(false, SeqCst) && !CRASHED.load(SeqCst) {
        _ = file.write_all_at(&BLANK, 0);
    }
    nix::unistd::alarm::set(within.as_secs().clamp(1, i32::MAX as u64) as u32);
}

fn parse(text: &str) -> Option<Crash> {
    let (name, cause) = text.strip_prefix(VERSION)?.strip_prefix(' ')?.trim().split_once(' ')?;
    Some(Crash { name: name.to_owned(), cause: cause.trim().to_owned() })
}

/// Signal handlers call this, so it must neither allocate nor lock.
fn record(cause: fmt::Arguments<'_>) {
    let ScopeName(name) = ScopeName::current();
    if let Some(file) = FILE.get().filter(|_| name[0] != b' ') {
        let mut line = BLANK;
        _ = write!(&mut line[..], "{VERSION} {} {cause}", str::from_utf8(&name).unwrap_or_default());
        _ = file.write_all_at(&line, 0);
    }
}

/// Records only the first failure, which is the cause of any that follow.
fn record_crash(cause: fmt::Arguments<'_>) {
    if !CRASHED.swap(true, SeqCst) {
        record(cause);
    }
}

fn install_handlers() {
    let previous_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let (file, line) = panic.location().map_or(("", 0), |at| (at.file(), at.line()));
        record_crash(format_args!("a panic at {file}:{line}"));
        previous_hook(panic);
    }));
    // Rust gives each thread a second stack, on which a handler runs after the first has overflowed.
    let flags = SaFlags::SA_ONSTACK | SaFlags::SA_RESETHAND;
    let action = SigAction::new(SigHandler::Handler(on_fatal_signal), flags, SigSet::empty());
    PREVIOUS_ACTIONS.get_or_init(|| FATAL.map(|signal| set_action(signal, &action)));
    set_action(SIGALRM, &SigAction::new(SigHandler::Handler(on_alarm), SaFlags::SA_RESTART, SigSet::empty()));
}

/// Returns the previous action. It is async-signal-safe.
#[allow(unsafe_code)]
fn set_action(signal: Signal, action: &SigAction) -> Option<SigAction> {
    // SAFETY: the action is one that the kernel gave, or has a handler from this file, which is async-signal-safe.
    unsafe { sigaction(signal, action) }.ok()
}

extern "C" fn on_fatal_signal(number: c_int) {
    let Some(index) = FATAL.iter().position(|&signal| signal as c_int == number) else { return };
    record_crash(format_args!("{}", FATAL[index].as_str()));
    match PREVIOUS_ACTIONS.get().and_then(|actions| actions[index].as_ref()) {
        // The instruction faults again, and that handler learns the address.
        Some(previous) if previous.flags().contains(SaFlags::SA_SIGINFO) => _ = set_action(FATAL[index], previous),
        _ => _ = raise(FATAL[index]),
    }
}

extern "C" fn on_alarm(_: c_int) {
    if !CRASHED.load(SeqCst) {
        HUNG.store(true, SeqCst);
        record(format_args!("a hang"));
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::process::Command;

    use super::*;

    const HOW: &str = "CRASH_TEST_HOW";
    const PATH: &str = "CRASH_TEST_PATH";

    fn overflow(depth: u64) -> u64 {
        let frame = black_box([depth; 64]);
        if black_box(true) { overflow(depth + 1) + frame[7] } else { 0 }
    }

    fn hang() {
        raise(SIGALRM).unwrap();
    }

    async fn fail(how: &str) {
        match how {
            "panic" => scope("pod-1", async { panic!("hunter2") }).await,
            "abort" => scope("pod-1", async { tokio::spawn(in_current_scope(async { std::process::abort() })).await })
                .await
                .unwrap(),
            "overflow" => _ = scope("pod-1", async { spawn_blocking(|| overflow(0)).await }).await,
            "hang" => sync_scope("pod-1", hang),
            "pause" => {
                sync_scope("pod-1", hang);
                reset_watchdog(Duration::from_secs(3600));
            }
            _ => {
                tokio::spawn(scope("pod-1", std::future::pending::<()>()));
                tokio::task::yield_now().await;
                std::process::abort();
            }
        }
    }

    #[tokio::test]
    async fn a_crash_names_the_work_in_which_it_happened_and_no_other() {
        if let (Ok(how), Some(path)) = (std::env::var(HOW), std::env::var_os(PATH)) {
            nix::sys::prctl::set_dumpable(false).unwrap();
            start_recording(Path::new(&path)).unwrap();
            return fail(&how).await;
        }
        let dir = tempfile::tempdir().unwrap();
        let (path, test) = (dir.path().join("crash"), std::thread::current().name().unwrap().to_owned());
        for (how, cause) in [
            ("panic", Some("a panic at lib/daemon/src/crash.rs:")),
            ("abort", Some("SIGABRT")),
            ("elsewhere", None),
            ("overflow", Some("SIGSEGV")),
            ("hang", Some("a hang")),
            ("pause", None),
        ] {
            let mut command = Command::new(std::env::current_exe().unwrap());
            let output = command.args(["--exact", &test]).env(HOW, how).env(PATH, &path).output().unwrap();
            assert_eq!(output.status.success(), ["hang", "pause"].contains(&how), "{how}: {output:?}");
            assert_eq!(String::from_utf8_lossy(&output.stderr).contains("overflowed its stack"), how == "overflow");
            let found = parse(&std::fs::read_to_string(&path).unwrap());
            let found = found.as_ref().map(|it| (it.name.as_str(), it.cause.trim_end_matches(char::is_numeric)));
            assert_eq!(found, cause.map(|cause| ("pod-1", cause)), "{how}");
        }
    }
}

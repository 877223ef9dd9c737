//! Signals turned into a cancellation token.

use std::io;

use nix::sys::signal::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// A token that the first SIGINT or SIGTERM cancels. Needs a tokio runtime.
///
/// Neither signal ends the process from here on. The listening task ends with the token, whoever cancels it.
pub(crate) fn on_signals() -> io::Result<CancellationToken> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let token = CancellationToken::new();
    let cancelled = token.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = interrupt.recv() => tracing::info!("shutting down on SIGINT"),
            _ = terminate.recv() => tracing::info!("shutting down on SIGTERM"),
            () = cancelled.cancelled() => {}
        }
        cancelled.cancel();
    });
    Ok(token)
}

/// Lets SIGHUP cancel the token too, unless the process ignores it, as under `nohup`.
pub(crate) fn cancel_on_hangup(token: CancellationToken) -> io::Result<()> {
    if !ignores_hangup(&std::fs::read_to_string("/proc/self/status").unwrap_or_default()) {
        let mut hangup = signal(SignalKind::hangup())?;
        tokio::spawn(async move {
            token.run_until_cancelled(hangup.recv()).await;
            token.cancel();
        });
    }
    Ok(())
}

fn ignores_hangup(proc_status: &str) -> bool {
    let mask = proc_status.lines().find_map(|line| u128::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (Signal::SIGHUP as i32 - 1)) != 0)
}

#[cfg(test)]
mod tests {
    use nix::sys::signal::{Signal, raise};

    #[tokio::test]
    async fn a_hangup_cancels_the_token_unless_it_is_ignored() {
        assert!(super::ignores_hangup("SigBlk:\t0000000000000000\nSigIgn:\t0000000000001001\n"));
        assert!(!super::ignores_hangup("SigBlk:\t0000000000000001\nSigIgn:\t0000000000001000\n"));
        // A handler replaces the disposition that tests inherit from `nohup`.
        let _handler = super::signal(super::SignalKind::hangup()).unwrap();
        let token = super::CancellationToken::new();
        super::cancel_on_hangup(token.clone()).unwrap();
        raise(Signal::SIGHUP).unwrap();
        tokio::time::timeout(std::time::Duration::from_secs(30), token.cancelled()).await.unwrap();
    }

    #[tokio::test]
    async fn either_signal_cancels_the_token() {
        for signal in [Signal::SIGINT, Signal::SIGTERM] {
            let token = super::on_signals().unwrap();
            tokio::task::yield_now().await;
            assert!(!token.is_cancelled());
            raise(signal).unwrap();
            tokio::time::timeout(std::time::Duration::from_secs(30), token.cancelled()).await.unwrap();
        }
    }
}

//! Signals turned into a cancellation token.

use std::io;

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

#[cfg(test)]
mod tests {
    use nix::sys::signal::{Signal, raise};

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

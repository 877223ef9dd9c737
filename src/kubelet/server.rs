//! The flags of a standalone kubelet's HTTPS server.

use std::convert::Infallible;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::LocalBoxFuture;
use mesolet_kubelet::{LocalNode, ServerParts, ServerTls};
use tokio::net::TcpListener;
use tokio::sync::watch;

const RELOAD_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[group(id = "https")]
#[command(next_help_heading = "Server")]
pub(super) struct Options {
    /// Serve the kubelet's API. It needs --kubeconfig or --client-ca-file, since no one is let in unchecked
    #[arg(long, value_name = "BOOL", default_value_t = true, action = clap::ArgAction::Set,
          num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    enable_server: bool,
    /// The address to serve on
    #[arg(long, value_name = "IP", default_value = "0.0.0.0")]
    address: IpAddr,
    /// The port to serve on
    #[arg(long, value_name = "PORT", default_value_t = 10250, value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) port: u16,
    /// The serving certificate, read again when it changes [default: a self-signed one]
    #[arg(long, value_name = "FILE", requires = "tls_private_key_file")]
    tls_cert_file: Option<PathBuf>,
    /// The key of --tls-cert-file
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    tls_private_key_file: Option<PathBuf>,
    /// The authorities whose client certificates are accepted
    #[arg(long, value_name = "FILE")]
    client_ca_file: Option<PathBuf>,
}

/// The certificate, the key and the client CA.
type Contents = [Option<Vec<u8>>; 3];
/// Reads the files again regularly, and gives changed certificates to the server.
type Reload<'a> = LocalBoxFuture<'a, Infallible>;

impl Options {
    pub(super) async fn bind(&self, node: LocalNode, in_cluster: bool) -> Result<Option<(ServerParts, Reload<'_>)>> {
        if !self.enable_server || !in_cluster && self.client_ca_file.is_none() {
            return Ok(None);
        }
        if self.client_ca_file.is_none() {
            tracing::warn!("with no --client-ca-file the API server's certificate is refused: kubectl logs will fail");
        }
        let mut contents = self.read()?;
        let (current, receiver) = watch::channel(tls(&node, &contents)?);
        let listener = TcpListener::bind((self.address, self.port)).await.with_context(|| {
            format!("cannot listen on port {} of {} (choose another --port or --address)", self.port, self.address)
        })?;
        let mut renew = move || {
            let newer = self.read()?;
            if newer != contents {
                current.send_replace(tls(&node, &newer)?);
                contents = newer;
            }
            anyhow::Ok(())
        };
        let reload = async move {
            loop {
                tokio::time::sleep(RELOAD_INTERVAL).await;
                if let Err(error) = renew() {
                    tracing::warn!("the server keeps the certificates that it has: {error:#}");
                }
            }
        };
        Ok(Some((ServerParts { listener, tls: receiver }, Box::pin(reload))))
    }

    fn read(&self) -> Result<Contents> {
        let read = |path: &Option<PathBuf>| {
            let named = |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
            path.as_ref().map(named).transpose()
        };
        Ok([read(&self.tls_cert_file)?, read(&self.tls_private_key_file)?, read(&self.client_ca_file)?])
    }
}

fn tls(node: &LocalNode, [chain, key, client_ca]: &Contents) -> Result<ServerTls> {
    match chain.as_ref().zip(key.as_ref()) {
        Some((chain, key)) => ServerTls::new(chain, key, client_ca.as_deref()),
        None => ServerTls::self_signed(node, client_ca.as_deref()),
    }
    .context("--tls-cert-file, --tls-private-key-file or --client-ca-file")
}

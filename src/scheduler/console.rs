//! The flags of the operator's port.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::bail;
use axum::http::Uri;
use mesolet_console::{MesosUi, Password, ServerOptions};
use mesolet_daemon::LocalUsers;

#[derive(clap::Args)]
#[group(id = "scheduler-console")]
#[command(next_help_heading = "Operator's port")]
pub(super) struct Options {
    /// Where operators find the dashboard, /healthz, /readyz, /configz, /metrics and /api/v1
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:10251")]
    listen: SocketAddr,
    /// A file with the port's password. With none, all but health and metrics is for root and this user, on this machine
    #[arg(long, value_name = "FILE")]
    listen_password_file: Option<PathBuf>,
    /// The certificate with which the port also speaks TLS, as it must to take the password beyond loopback
    #[arg(long, value_name = "FILE", requires = "listen_key_file")]
    listen_cert_file: Option<PathBuf>,
    /// The key of --listen-cert-file
    #[arg(long, value_name = "FILE", requires = "listen_cert_file")]
    listen_key_file: Option<PathBuf>,
    /// Other users of this machine who may read the port while it has no password
    #[arg(long, value_name = "UID,...", value_delimiter = ',', value_parser = crate::flags::user_id)]
    listen_users: Vec<u32>,
    /// Recognise users in this network namespace too. `local up` names the machine's
    #[arg(long, value_name = "FILE", hide = true)]
    listen_netns: Option<PathBuf>,
    /// Addresses that need no password, such as that of a proxy that authenticates
    #[arg(long, value_name = "IP,...", value_delimiter = ',')]
    listen_trust: Vec<IpAddr>,
    /// Where browsers find the dashboard, for the link in the Mesos UI [default: at --listen]
    #[arg(long, value_name = "URL", value_parser = web_url)]
    dashboard_url: Option<String>,
    /// Where browsers find the Mesos UI, for the dashboard's links to sandboxes, or none [default: the leading master]
    #[arg(long, value_name = "URL", value_parser = mesos_ui)]
    mesos_ui: Option<MesosUi>,
    /// Serve CPU profiles at /debug/pprof/profile
    #[arg(long)]
    profiling: bool,
}

/// Mesos shows the URL to everyone, so it may hold no password.
fn web_url(text: &str) -> anyhow::Result<String> {
    let url = text.parse::<Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    match url.as_ref().and_then(Uri::authority) {
        Some(authority) if authority.as_str().contains('@') => bail!("leave the user and the password out"),
        Some(_) => Ok(text.to_owned()),
        None => bail!("give an http:// or https:// URL"),
    }
}

fn mesos_ui(text: &str) -> anyhow::Result<MesosUi> {
    if text == "none" { Ok(MesosUi::None) } else { web_url(text).map(MesosUi::At) }
}

impl Options {
    pub(super) fn server_options(self, settings: BTreeMap<String, String>) -> anyhow::Result<ServerOptions> {
        Ok(ServerOptions {
            listen: self.listen,
            password: self.listen_password_file.as_deref().map(Password::read).transpose()?,
            certificate: self.listen_cert_file.zip(self.listen_key_file),
            users: LocalUsers { others: self.listen_users, netns: self.listen_netns },
            trusted: self.listen_trust,
            url: self.dashboard_url,
            mesos_ui: self.mesos_ui.unwrap_or(MesosUi::Leader),
            profiling: self.profiling,
            settings,
        })
    }
}

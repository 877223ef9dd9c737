use std::path::PathBuf;
use std::time::Duration;

use clap::ArgAction;
use mesolet_daemon::duration;

#[derive(Clone, Debug, PartialEq, Eq, clap::Args)]
#[group(id = "cluster-network")]
#[command(next_help_heading = "Cluster network")]
pub struct Options {
    /// Run kube-proxy on the node; turn it off beside a kube-proxy DaemonSet
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set,
          num_args = 0..=1, default_missing_value = "true")]
    pub run_proxy: bool,
    /// Where kube-proxy is installed on the node [default: the scheduler's own, fetched; else from PATH]
    #[arg(long, value_name = "PATH")]
    pub proxy_path: Option<PathBuf>,
    /// How kube-proxy carries Services
    #[arg(long, value_name = "MODE", default_value = "iptables", value_parser = ["iptables", "nftables", "ipvs"])]
    pub(crate) proxy_mode: String,
    /// kube-proxy's health port, on every address
    #[arg(long, value_name = "PORT", default_value_t = 10256, value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) proxy_healthz_port: u16,
    /// How much kube-proxy logs
    #[arg(long, value_name = "LEVEL", default_value_t = 0)]
    pub(crate) proxy_logv: u8,
    /// Another flag for kube-proxy, as in --proxy-arg=--masquerade-all; may be repeated
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    pub(crate) proxy_arg: Vec<String>,
    /// Raise the machine's limit on tracked connections to this many a core; 0 leaves it
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    pub(crate) conntrack_max_per_core: u32,
    /// Set how long the machine tracks an idle TCP connection; 0 leaves it
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = duration::parse)]
    pub(crate) conntrack_tcp_timeout_established: Duration,
    /// Set how long the machine tracks a half-closed TCP connection; 0 leaves it
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = duration::parse)]
    pub(crate) conntrack_tcp_timeout_close_wait: Duration,
    /// With mesolet's own bridge, route to the other nodes' pods; turn it off if the routers do that
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub(crate) install_routes: bool,
}

impl Options {
    /// The flags that give another process these options.
    pub fn to_args(&self) -> Vec<String> {
        let flags = [
            ("run-proxy", self.run_proxy.to_string()),
            ("proxy-mode", self.proxy_mode.clone()),
            ("proxy-healthz-port", self.proxy_healthz_port.to_string()),
            ("proxy-logv", self.proxy_logv.to_string()),
            ("conntrack-max-per-core", self.conntrack_max_per_core.to_string()),
            ("conntrack-tcp-timeout-established", duration::format(self.conntrack_tcp_timeout_established)),
            ("conntrack-tcp-timeout-close-wait", duration::format(self.conntrack_tcp_timeout_close_wait)),
            ("install-routes", self.install_routes.to_string()),
        ];
        let path = self.proxy_path.iter().map(|path| ("proxy-path", path.display().to_string()));
        let more = self.proxy_arg.iter().map(|arg| ("proxy-arg", arg.clone()));
        flags.into_iter().chain(path).chain(more).map(|(name, value)| format!("--{name}={value}")).collect()
    }

    /// The Node authorizer shows a node only its own Node, so routes too need the rights of kube-proxy.
    pub fn needs_proxy_rights(&self) -> bool {
        self.run_proxy || self.install_routes
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    #[test]
    fn every_flag_survives_the_trip_to_an_executor() {
        let flags = "--run-proxy=false --proxy-mode=nftables --proxy-healthz-port=1 --proxy-logv=2 \
                     --conntrack-max-per-core=3 --conntrack-tcp-timeout-established=4h \
                     --conntrack-tcp-timeout-close-wait=5m --install-routes=false --proxy-path=/p --proxy-arg=--a=b";
        let command = Options::augment_args(Command::new("").no_binary_name(true));
        assert_eq!(command.get_arguments().count(), flags.split(' ').count());
        let options = Options::from_arg_matches(&command.get_matches_from(flags.split(' '))).unwrap();
        assert_eq!(options.to_args().join(" "), flags);
    }
}

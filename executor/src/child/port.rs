//! The kubelet's port: 10250 where it can have that, and otherwise the one that the scheduler gave it.

use std::io;
use std::net::IpAddr;

use mesolet_contract::{DEFAULT_KUBELET_PORT, ExecutorOptions};
use tokio::net::TcpListener;
use tracing::warn;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct KubeletPorts {
    /// Tried first.
    preferred: Option<u16>,
    given: u16,
}

#[derive(Debug, thiserror::Error)]
#[error("the kubelet cannot listen on port {port}: {error}; free it, or see the scheduler's --kubelet-port")]
pub(super) struct ListenError {
    port: u16,
    error: io::Error,
}

impl KubeletPorts {
    /// Inside Mesos's cgroups, `network/ports` may destroy the executor for a port that it does not hold.
    pub(super) fn new(options: &ExecutorOptions, has_left_cgroups: bool) -> Self {
        let given = options.kubelet_port;
        let prefers_default = has_left_cgroups && !options.fixed_kubelet_port && given != DEFAULT_KUBELET_PORT;
        Self { preferred: prefers_default.then_some(DEFAULT_KUBELET_PORT), given }
    }

    /// For an agent whose `ports` resource includes 10250. The scheduler gives that port if the executor holds it.
    pub(super) fn only_given(self) -> Self {
        Self { preferred: None, ..self }
    }

    /// Returns the listener with its port.
    pub(super) async fn listen(self, ip: IpAddr) -> Result<(TcpListener, u16), ListenError> {
        let Self { preferred, given } = self;
        if let Some(port) = preferred {
            match TcpListener::bind((ip, port)).await {
                Ok(listener) => return Ok((listener, port)),
                Err(error) => warn!("the kubelet takes port {given}, since it cannot listen on {port}: {error}"),
            }
        }
        let listener = TcpListener::bind((ip, given)).await.map_err(|error| ListenError { port: given, error })?;
        Ok((listener, given))
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn the_default_port_is_preferred_only_outside_mesos_cgroups_and_unless_the_operator_chose_one() {
        let preferred = |fixed_kubelet_port, has_left_cgroups| {
            let options = ExecutorOptions { kubelet_port: 32000, fixed_kubelet_port, ..ExecutorOptions::default() };
            KubeletPorts::new(&options, has_left_cgroups).preferred
        };
        assert_eq!([preferred(false, true), preferred(false, false), preferred(true, true)], [Some(10250), None, None]);
    }

    #[tokio::test]
    async fn a_taken_port_falls_back_to_the_given_one_which_an_error_names() {
        let ip = IpAddr::from(Ipv4Addr::LOCALHOST);
        let holder = TcpListener::bind((ip, 0)).await.unwrap();
        let taken = holder.local_addr().unwrap().port();
        assert_eq!(KubeletPorts { preferred: Some(taken), given: 0 }.listen(ip).await.unwrap().1, 0);
        assert_eq!(KubeletPorts { preferred: Some(0), given: taken }.listen(ip).await.unwrap().1, 0);
        assert_eq!(KubeletPorts { preferred: None, given: taken }.listen(ip).await.unwrap_err().port, taken);
    }
}

//! One try of a probe.

use std::time::Duration;

use k8s_openapi::api::core::v1::Probe;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use mesolet_runtime::Error;
use tokio::net::TcpStream;

use super::schedule::positive;
use super::{Outcome, Subject, grpc, http};
use crate::spec;

pub(super) async fn once(subject: &Subject<'_>, probe: &Probe) -> Outcome {
    let timeout = Duration::from_secs(positive(probe.timeout_seconds, 1));
    if let Some(exec) = &probe.exec {
        let command = spec::expand_probe_command(subject.container, exec.command.as_deref().unwrap_or_default());
        return match subject.runtime.exec(subject.id, &command, timeout).await {
            Ok(ended) if ended.code == 0 => Outcome::Passed,
            Ok(ended) => Outcome::Failed(String::from_utf8_lossy(&ended.output).into_owned()),
            Err(Error::ExecTimeout(_)) => {
                Outcome::Failed(format!("command timed out: {:?} timed out after {timeout:?}", command.join(" ")))
            }
            Err(error) => Outcome::Errored(error.to_string()),
        };
    }
    match tokio::time::timeout(timeout, over_the_network(subject, probe)).await {
        Ok(outcome) => outcome.unwrap_or_else(Outcome::Errored),
        Err(_) => Outcome::Failed(format!("context deadline exceeded: no answer within {timeout:?}")),
    }
}

async fn over_the_network(subject: &Subject<'_>, probe: &Probe) -> Result<Outcome, String> {
    if let Some(get) = &probe.http_get {
        let request = http::Get::new(get, &subject.address(get.host.as_deref(), &get.port)?, "probe")?;
        Ok(match request.send().await {
            Ok(answer) if answer.status.is_success() => Outcome::Passed,
            Ok(answer) if answer.status.is_redirection() => {
                Outcome::Warned(format!("Probe terminated redirects, Response body: {}", answer.body))
            }
            Ok(answer) => Outcome::Failed(format!("HTTP probe failed with statuscode: {}", answer.status.as_u16())),
            Err(error) => Outcome::Failed(error),
        })
    } else if let Some(tcp) = &probe.tcp_socket {
        Ok(dial(&subject.address(tcp.host.as_deref(), &tcp.port)?)
            .await
            .map_or_else(Outcome::Failed, |_| Outcome::Passed))
    } else if let Some(action) = &probe.grpc {
        let address = subject.address(None, &IntOrString::Int(action.port))?;
        Ok(grpc::check(&address, action.service.clone().unwrap_or_default()).await)
    } else {
        Err("the probe has no handler".to_owned())
    }
}

pub(super) async fn dial(address: &str) -> Result<TcpStream, String> {
    TcpStream::connect(address).await.map_err(|error| match error.raw_os_error() {
        Some(code) => {
            format!("dial tcp {address}: connect: {}", nix::errno::Errno::from_raw(code).desc().to_lowercase())
        }
        None => format!("dial tcp {address}: {error}"),
    })
}

//! One try of a probe.

use std::time::Duration;

use k8s_openapi::api::core::v1::Probe;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use mesolet_runtime::Error;
use tokio::io::{AsyncReadExt, Join, Take};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::timeout;

use super::schedule::positive;
use super::{Outcome, Subject, grpc, http};
use crate::spec;

/// Of one connection. A server can send interim answers or empty frames without end, which no limit on a body counts.
const MOST_BYTES_READ: u64 = 256 << 10;

pub(super) async fn once(subject: &Subject<'_>, probe: &Probe) -> Outcome {
    let limit = Duration::from_secs(positive(probe.timeout_seconds, 1));
    if let Some(exec) = &probe.exec {
        let command = spec::expand_probe_command(subject.container, exec.command.as_deref().unwrap_or_default());
        return match subject.runtime.exec(subject.id, &command, limit).await {
            Ok(ended) if ended.code == 0 => Outcome::Passed,
            Ok(ended) => Outcome::Failed(String::from_utf8_lossy(&ended.output).into_owned()),
            Err(Error::ExecTimeout(_)) => {
                Outcome::Failed(format!("command timed out: {:?} timed out after {limit:?}", command.join(" ")))
            }
            Err(error) => Outcome::Errored(error.to_string()),
        };
    }
    over_the_network(subject, probe, limit).await.unwrap_or_else(Outcome::Errored)
}

async fn over_the_network(subject: &Subject<'_>, probe: &Probe, limit: Duration) -> Result<Outcome, String> {
    if let Some(get) = &probe.http_get {
        let request = http::Get::new(get, &subject.address(get.host.as_deref(), &get.port)?, "probe")?;
        let late = |_| Err(format!("Get \"{}\": context deadline exceeded (no answer within {limit:?})", request.url));
        Ok(match timeout(limit, request.send()).await.unwrap_or_else(late) {
            Ok(answer) if answer.status.is_success() => Outcome::Passed,
            Ok(answer) if answer.status.is_redirection() => {
                Outcome::Warned(format!("Probe terminated redirects, Response body: {}", answer.body))
            }
            Ok(answer) => Outcome::Failed(format!("HTTP probe failed with statuscode: {}", answer.status.as_u16())),
            Err(error) => Outcome::Failed(error),
        })
    } else if let Some(tcp) = &probe.tcp_socket {
        let address = subject.address(tcp.host.as_deref(), &tcp.port)?;
        let late = |_| Err(format!("dial tcp {address}: i/o timeout"));
        Ok(timeout(limit, dial(&address)).await.unwrap_or_else(late).map_or_else(Outcome::Failed, |_| Outcome::Passed))
    } else if let Some(action) = &probe.grpc {
        let address = subject.address(None, &IntOrString::Int(action.port))?;
        let late = |_| Outcome::Failed(format!("timeout: health rpc to {address:?} did not complete within {limit:?}"));
        Ok(timeout(limit, grpc::check(&address, action.service.clone().unwrap_or_default())).await.unwrap_or_else(late))
    } else {
        Err("the probe has no handler".to_owned())
    }
}

/// The connection ends once too much has been read from it.
pub(super) async fn dial(address: &str) -> Result<Join<Take<OwnedReadHalf>, OwnedWriteHalf>, String> {
    let bounded = |stream: TcpStream| {
        _ = stream.set_nodelay(true);
        let (reader, writer) = stream.into_split();
        tokio::io::join(reader.take(MOST_BYTES_READ), writer)
    };
    TcpStream::connect(address).await.map(bounded).map_err(|error| match error.raw_os_error() {
        Some(code) => {
            format!("dial tcp {address}: connect: {}", nix::errno::Errno::from_raw(code).desc().to_lowercase())
        }
        None => format!("dial tcp {address}: {error}"),
    })
}

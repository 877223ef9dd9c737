//! The generated gRPC clients, the connection, and what its errors mean. No other module of this back end reads their
//! text.

use std::error::Error as _;
use std::time::Duration;

use async_trait::async_trait;
use hyper_util::rt::TokioIo;
use mesolet_daemon::http::cause;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

use self::v1::image_service_client::ImageServiceClient;
use self::v1::runtime_service_client::RuntimeServiceClient;
use crate::daemon::socket_path;
use crate::deadline::{DEADLINE, with_deadline};
use crate::error::shim_timed_out;
use crate::starter::StartContainer;
use crate::{Error, Labels, Result};

macro_rules! generated {
    ($name:ident, $package:literal) => {
        #[allow(unreachable_pub, clippy::all, reason = "generated")]
        pub(super) mod $name {
            tonic::include_proto!($package);
        }
    };
}

generated!(v1, "runtime.v1");
generated!(content, "containerd.services.content.v1");
generated!(events, "containerd.services.events.v1");
generated!(images, "containerd.services.images.v1");
generated!(introspection, "containerd.services.introspection.v1");
generated!(leases, "containerd.services.leases.v1");

/// Far more than the listing of a full node takes.
const MAX_RESPONSE_BYTES: usize = 40 << 20;

type Reply<T> = Result<Response<T>, Status>;

/// Connects on first use, and reconnects by itself.
#[derive(Clone)]
pub(crate) struct Connection(pub Channel);

impl Connection {
    pub(crate) fn new(endpoint: &str) -> Result<Self> {
        let advice = "give --container-runtime-endpoint as unix://PATH";
        let unusable = || Error::Failed(format!("{endpoint:?} is not a CRI endpoint; {advice}"));
        let socket = socket_path(endpoint).ok_or_else(unusable)?.to_owned();
        let connector = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        Ok(Self(Endpoint::from_static("http://localhost").connect_with_connector_lazy(connector)))
    }

    pub(super) fn runtime(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub(super) fn images(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub(super) async fn container(&self, id: &str) -> Result<Option<v1::ContainerStatus>> {
        let request = v1::ContainerStatusRequest { container_id: id.to_owned() };
        let response = call_optional("inspect a container", self.runtime().container_status(request)).await?;
        Ok(response.and_then(|response| response.status))
    }

    pub(super) async fn sandbox(&self, id: &str) -> Result<Option<v1::PodSandboxStatus>> {
        let request = v1::PodSandboxStatusRequest { pod_sandbox_id: id.to_owned() };
        let response = call_optional("inspect a sandbox", self.runtime().pod_sandbox_status(request)).await?;
        Ok(response.and_then(|response| response.status))
    }

    pub(super) async fn sandboxes(&self, selector: &Labels) -> Result<Vec<v1::PodSandbox>> {
        let filter = Some(v1::PodSandboxFilter { label_selector: selector.clone() });
        Ok(call("list sandboxes", self.runtime().list_pod_sandbox(v1::ListPodSandboxRequest { filter })).await?.items)
    }

    pub(super) async fn containers(&self, selector: &Labels) -> Result<Vec<v1::Container>> {
        let filter = Some(v1::ContainerFilter { label_selector: selector.clone() });
        let request = v1::ListContainersRequest { filter };
        Ok(call("list containers", self.runtime().list_containers(request)).await?.containers)
    }
}

#[async_trait]
impl StartContainer for Connection {
    async fn start(&self, id: &str) -> Result<()> {
        let request = v1::StartContainerRequest { container_id: id.to_owned() };
        let Err(status) = self.runtime().start_container(request).await else { return Ok(()) };
        if status.code() == Code::AlreadyExists {
            return Err(Error::StartInterrupted(status.message().to_owned()));
        }
        let error = from_status(status);
        if matches!(error, Error::Failed(_))
            && let Some(container) = self.container(id).await?.filter(|it| shim_timed_out(&it.message))
        {
            return Err(Error::StartInterrupted(container.message));
        }
        Err(error)
    }
}

/// Awaits a gRPC call under the usual deadline. `action` names it in the error.
pub(super) async fn call<T>(action: &str, rpc: impl Future<Output = Reply<T>>) -> Result<T> {
    call_within(DEADLINE, action, rpc).await
}

pub(super) async fn call_within<T>(deadline: Duration, action: &str, rpc: impl Future<Output = Reply<T>>) -> Result<T> {
    with_deadline(deadline, action, async { rpc.await.map(Response::into_inner).map_err(from_status) }).await
}

/// `None` if the object does not exist.
pub(super) async fn call_optional<T>(action: &str, rpc: impl Future<Output = Reply<T>>) -> Result<Option<T>> {
    with_deadline(DEADLINE, action, ignore_code(Code::NotFound, rpc)).await
}

/// Awaits a call with no deadline, and turns an error with the `expected` code into `None`.
pub(super) async fn ignore_code<T>(expected: Code, rpc: impl Future<Output = Reply<T>>) -> Result<Option<T>> {
    match rpc.await {
        Ok(response) => Ok(Some(response.into_inner())),
        Err(status) if status.code() == expected => Ok(None),
        Err(status) => Err(from_status(status)),
    }
}

/// The failures that containerd reports only in its message, with no code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FailureKind {
    /// Another call is starting or removing the container.
    Busy,
    /// Another sandbox has the name.
    NameReserved,
    CniPluginMissing,
    /// The sandbox's process died as it started, as it does if its OOM score is not allowed.
    InitFailed,
    Other,
}

impl FailureKind {
    /// `message` is that of an `Error::Failed`.
    pub(super) fn of(message: &str) -> Self {
        let patterns = [
            ("in removing state", Self::Busy),
            ("in starting state", Self::Busy),
            ("reserve", Self::NameReserved),
            ("failed to find plugin", Self::CniPluginMissing),
            ("oom_score_adj", Self::InitFailed),
            ("child's PID", Self::InitFailed),
        ];
        patterns.into_iter().find(|(text, _)| message.contains(text)).map_or(Self::Other, |(_, kind)| kind)
    }
}

/// The name of the sandbox image, if `message` says that containerd could neither find nor pull it.
pub(super) fn missing_sandbox_image(message: &str) -> Option<&str> {
    let (before, rest) = message.split_once("failed to get sandbox image \"")?;
    // Other failures quote the pod's own text, which must not be able to name an image.
    let is_cause = before.split_terminator(": ").all(|part| part.starts_with("failed to start sandbox "));
    rest.split_once('"').filter(|_| is_cause).map(|(name, _)| name)
}

pub(super) fn from_status(status: Status) -> Error {
    // Only a status made on this side, from a broken connection, has a source.
    let cause = match status.source() {
        Some(_) => cause(&status),
        None if matches!(status.code(), Code::Unavailable | Code::Cancelled) => status.message().to_owned(),
        None if status.message() == "server is not initialized yet" => "it is starting".to_owned(),
        None => return Error::Failed(status.message().to_owned()),
    };
    Error::Unavailable(format!("the CRI runtime does not answer: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sandbox_image_is_taken_only_from_the_cause_of_a_failure() {
        let cause = r#"failed to get sandbox image "registry.k8s.io/pause:3.10": failed to pull image"#;
        let in_start = format!(r#"failed to start sandbox "4f": {cause}"#);
        assert_eq!([cause, &in_start].map(missing_sandbox_image), [Some("registry.k8s.io/pause:3.10"); 2]);
        assert_eq!(missing_sandbox_image(&format!("failed to setup network for sandbox: {cause}")), None);
    }
}

//! The generated gRPC clients, the connection, and what its errors mean.

use std::error::Error as _;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use mesolet_daemon::http::cause;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

use crate::interface::{DEADLINE, within};
use crate::options::socket_path;
use crate::status::shim_timed_out;
use crate::{Error, Result};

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
generated!(leases, "containerd.services.leases.v1");

/// Far more than the listing of a full node takes.
const LARGEST_ANSWER: usize = 40 << 20;

/// Connects again by itself after a break.
#[derive(Clone)]
pub(crate) struct Connection(pub Channel);

impl Connection {
    pub(crate) fn to(endpoint: &str) -> Result<Self> {
        let advice = "give --container-runtime-endpoint as unix://PATH";
        let unusable = || Error::Failed(format!("{endpoint:?} is not a CRI endpoint; {advice}"));
        let socket = socket_path(endpoint).ok_or_else(unusable)?.to_owned();
        let connector = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        Ok(Self(Endpoint::from_static("http://localhost").connect_with_connector_lazy(connector)))
    }

    pub(super) fn runtime(&self) -> v1::runtime_service_client::RuntimeServiceClient<Channel> {
        v1::runtime_service_client::RuntimeServiceClient::new(self.0.clone()).max_decoding_message_size(LARGEST_ANSWER)
    }

    pub(super) fn images(&self) -> v1::image_service_client::ImageServiceClient<Channel> {
        v1::image_service_client::ImageServiceClient::new(self.0.clone()).max_decoding_message_size(LARGEST_ANSWER)
    }

    pub(crate) async fn start(&self, id: &str) -> Result<()> {
        let request = v1::StartContainerRequest { container_id: id.to_owned() };
        let Err(status) = self.runtime().start_container(request).await else { return Ok(()) };
        if status.code() == Code::AlreadyExists {
            return Err(Error::StartInterrupted(status.message().to_owned()));
        }
        let error = convert(status);
        if matches!(error, Error::Failed(_))
            && let Some(container) = self.container(id).await?.filter(|it| shim_timed_out(&it.message))
        {
            return Err(Error::StartInterrupted(container.message));
        }
        Err(error)
    }

    pub(super) async fn container(&self, id: &str) -> Result<Option<v1::ContainerStatus>> {
        let request = v1::ContainerStatusRequest { container_id: id.to_owned() };
        Ok(ask_about("inspect a container", self.runtime().container_status(request)).await?.and_then(|it| it.status))
    }

    pub(super) async fn sandbox(&self, id: &str) -> Result<Option<v1::PodSandboxStatus>> {
        let request = v1::PodSandboxStatusRequest { pod_sandbox_id: id.to_owned() };
        Ok(ask_about("inspect a sandbox", self.runtime().pod_sandbox_status(request)).await?.and_then(|it| it.status))
    }

    pub(super) async fn sandboxes(&self, selector: &crate::Labels) -> Result<Vec<v1::PodSandbox>> {
        let filter = Some(v1::PodSandboxFilter { label_selector: selector.clone() });
        Ok(ask("list sandboxes", self.runtime().list_pod_sandbox(v1::ListPodSandboxRequest { filter })).await?.items)
    }

    pub(super) async fn containers(&self, selector: &crate::Labels) -> Result<Vec<v1::Container>> {
        let filter = Some(v1::ContainerFilter { label_selector: selector.clone() });
        let request = v1::ListContainersRequest { filter };
        Ok(ask("list containers", self.runtime().list_containers(request)).await?.containers)
    }
}

pub(super) async fn ask<T>(what: &str, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    ask_within(DEADLINE, what, call).await
}

pub(super) async fn ask_within<T>(
    deadline: Duration,
    what: &str,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T> {
    within(deadline, what, async { call.await.map(Response::into_inner).map_err(convert) }).await
}

/// `None` if the thing does not exist.
pub(super) async fn ask_about<T>(
    what: &str,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<Option<T>> {
    within(DEADLINE, what, async { unless(Code::NotFound, call.await) }).await
}

/// `None` in place of the `expected` refusal.
pub(super) fn unless<T>(expected: Code, answer: Result<Response<T>, Status>) -> Result<Option<T>> {
    match answer {
        Ok(response) => Ok(Some(response.into_inner())),
        Err(status) if status.code() == expected => Ok(None),
        Err(status) => Err(convert(status)),
    }
}

pub(super) fn convert(status: Status) -> Error {
    // Only a status made on this side, from a broken connection, has a source.
    let cause = match status.source() {
        Some(_) => cause(&status),
        None if matches!(status.code(), Code::Unavailable | Code::Cancelled) => status.message().to_owned(),
        None if status.message() == "server is not initialized yet" => "it is starting".to_owned(),
        None => return Error::Failed(status.message().to_owned()),
    };
    Error::Unavailable(format!("the CRI runtime does not answer: {cause}"))
}

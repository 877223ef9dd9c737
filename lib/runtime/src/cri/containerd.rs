//! containerd's own API, for what CRI cannot do with images: import one, tag one, and report a pull's progress.

use std::collections::BTreeMap;

use futures::stream;
use jiff::Timestamp;
use mesolet_pod::Bytes;
use tonic::metadata::MetadataValue;
use tonic::{Code, Request};

use super::api::content::content_client::ContentClient;
use super::api::images::images_client::ImagesClient;
use super::api::leases::leases_client::LeasesClient;
use super::api::{Connection, call, content, images, leases};
use super::errors::{from_status, ignore_code};
use crate::deadline::DEADLINE;
use crate::pause::{Blob, PauseImage};
use crate::{Error, Labels, PullProgress, Result};

/// The containerd namespace that CRI uses.
pub(super) const NAMESPACE: &str = "k8s.io";

fn namespaced<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("containerd-namespace", MetadataValue::from_static(NAMESPACE));
    request
}

/// Stores the pause image under its own name. CRI unpacks it when it first uses it.
pub(super) async fn import(connection: &Connection, pause: &PauseImage) -> Result<()> {
    // The lease keeps the blobs from garbage collection until the image refers to them, and expires if this process
    // dies.
    let mut client = LeasesClient::new(connection.0.clone());
    let labels = Labels::from([("containerd.io/gc.expire".into(), format!("{:.0}", Timestamp::now() + 5 * DEADLINE))]);
    let created = call("make a lease", client.create(namespaced(leases::CreateRequest { labels }))).await?;
    let lease = created.lease.unwrap_or_default().id;

    let children = Labels::from([
        ("containerd.io/gc.ref.content.config".into(), pause.config.digest.clone()),
        ("containerd.io/gc.ref.content.l.0".into(), pause.layer.digest.clone()),
    ]);
    for (blob, labels) in [(&pause.layer, Labels::new()), (&pause.config, Labels::new()), (&pause.manifest, children)] {
        write_blob(connection, &lease, blob, labels).await?;
    }
    let Blob { media_type, digest, bytes } = &pause.manifest;
    let target =
        images::Descriptor { media_type: (*media_type).into(), digest: digest.clone(), size: bytes.len() as i64 };
    create_image(connection, &pause.name, Some(target)).await?;
    call("end a lease", client.delete(namespaced(leases::DeleteRequest { id: lease }))).await.map(drop)
}

async fn write_blob(connection: &Connection, lease: &str, blob: &Blob, labels: Labels) -> Result<()> {
    let mut commit = namespaced(stream::iter([content::WriteContentRequest {
        action: content::WriteAction::Commit.into(),
        // Two processes may import at once, and each needs an upload of its own.
        r#ref: format!("mesolet-{lease}-{}", blob.digest),
        total: blob.bytes.len() as i64,
        expected: blob.digest.clone(),
        data: blob.bytes.clone(),
        labels,
    }]));
    let lease = lease.parse().map_err(|_| Error::Failed(format!("containerd made an unusable lease, {lease:?}")))?;
    commit.metadata_mut().insert("containerd-lease", lease);
    let written = async {
        ContentClient::new(connection.0.clone()).write(commit).await?.into_inner().message().await?;
        Ok(tonic::Response::new(()))
    };
    ignore_code(Code::AlreadyExists, written.await).map(drop)
}

/// Gives the image `existing` a second name, unless that name is taken.
pub(super) async fn tag(connection: &Connection, existing: &str, name: &str) -> Result<()> {
    let get = namespaced(images::GetImageRequest { name: existing.to_owned() });
    let found = call("find an image", ImagesClient::new(connection.0.clone()).get(get)).await?;
    create_image(connection, name, found.image.and_then(|image| image.target)).await
}

async fn create_image(connection: &Connection, name: &str, target: Option<images::Descriptor>) -> Result<()> {
    let image = Some(images::Image { name: name.to_owned(), target });
    let response =
        ImagesClient::new(connection.0.clone()).create(namespaced(images::CreateImageRequest { image })).await;
    ignore_code(Code::AlreadyExists, response).map(drop)
}

/// Every unfinished download in CRI's namespace, by name. containerd does not report which pull each belongs to.
pub(super) async fn downloads(connection: &Connection) -> Result<BTreeMap<String, PullProgress>> {
    let response =
        ContentClient::new(connection.0.clone()).list_statuses(namespaced(content::ListStatusesRequest {})).await;
    let bytes = |count: i64| Bytes(count.try_into().unwrap_or(0));
    let progress = |status: &content::Status| PullProgress {
        done: bytes(status.offset),
        total: bytes(status.total.max(status.offset)),
    };
    let statuses = response.map_err(from_status)?.into_inner().statuses;
    Ok(statuses.iter().map(|status| (status.r#ref.clone(), progress(status))).collect())
}

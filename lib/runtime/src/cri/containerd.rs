//! containerd's own API, for what CRI cannot do with images: import one, tag one, and report a pull's progress.
//! It also tells where containerd keeps the images of a Docker daemon.

use std::collections::BTreeMap;
use std::path::PathBuf;

use futures::stream;
use jiff::Timestamp;
use mesolet_pod::Bytes;
use tonic::metadata::MetadataValue;
use tonic::{Code, Request};

use super::api::content::content_client::ContentClient;
use super::api::images::images_client::ImagesClient;
use super::api::introspection::introspection_client::IntrospectionClient;
use super::api::leases::leases_client::LeasesClient;
use super::api::{Connection, call, content, from_status, ignore_code, images, introspection, leases};
use crate::deadline::DEADLINE;
use crate::pause::{Blob, PAUSE};
use crate::{Error, Labels, PullProgress, Result};

/// The containerd namespace that CRI uses.
pub(super) const NAMESPACE: &str = "k8s.io";

fn namespaced<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("containerd-namespace", MetadataValue::from_static(NAMESPACE));
    request
}

/// Stores the pause image under its own name. CRI unpacks it when it first uses it.
pub(super) async fn import_pause_image(connection: &Connection) -> Result<()> {
    // The lease keeps the blobs from garbage collection until the image uses them, and expires if this process dies.
    let mut client = LeasesClient::new(connection.0.clone());
    let labels = Labels::from([("containerd.io/gc.expire".into(), format!("{:.0}", Timestamp::now() + 5 * DEADLINE))]);
    let created = call("make a lease", client.create(namespaced(leases::CreateRequest { labels }))).await?;
    let lease = created.lease.unwrap_or_default().id;

    let children = Labels::from([
        ("containerd.io/gc.ref.content.config".into(), PAUSE.config.digest.clone()),
        ("containerd.io/gc.ref.content.l.0".into(), PAUSE.layer.digest.clone()),
    ]);
    for (blob, labels) in [(&PAUSE.layer, Labels::new()), (&PAUSE.config, Labels::new()), (&PAUSE.manifest, children)] {
        write_blob(connection, &lease, blob, labels).await?;
    }
    let Blob { media_type, digest, bytes } = &PAUSE.manifest;
    let (media_type, digest, size) = ((*media_type).into(), digest.clone(), bytes.len() as i64);
    create_image(connection, &PAUSE.name, Some(images::Descriptor { media_type, digest, size })).await?;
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
    ignore_code(Code::AlreadyExists, written).await.map(drop)
}

/// Gives the image `existing` a second name, unless that name is taken.
pub(super) async fn tag(connection: &Connection, existing: &str, name: &str) -> Result<()> {
    let get = namespaced(images::GetImageRequest { name: existing.to_owned() });
    let found = call("find an image", ImagesClient::new(connection.0.clone()).get(get)).await?;
    create_image(connection, name, found.image.and_then(|image| image.target)).await
}

async fn create_image(connection: &Connection, name: &str, target: Option<images::Descriptor>) -> Result<()> {
    let image = Some(images::Image { name: name.to_owned(), target });
    let request = namespaced(images::CreateImageRequest { image });
    ignore_code(Code::AlreadyExists, ImagesClient::new(connection.0.clone()).create(request)).await.map(drop)
}

/// The progress of each download, by name.
pub(super) type Downloads = BTreeMap<String, PullProgress>;

/// Every unfinished download in CRI's namespace. containerd does not report which pull each belongs to.
pub(super) async fn downloads(connection: &Connection) -> Result<Downloads> {
    let request = namespaced(content::ListStatusesRequest {});
    let response = ContentClient::new(connection.0.clone()).list_statuses(request).await.map_err(from_status)?;
    let bytes = |count: i64| Bytes(count.try_into().unwrap_or(0));
    let download = |content::Status { r#ref, offset, total, .. }| {
        (r#ref, PullProgress { done: bytes(offset), total: bytes(total.max(offset)) })
    };
    Ok(response.into_inner().statuses.into_iter().map(download).collect())
}

/// The directory in which `snapshotter` keeps unpacked images, or else that of the content store.
pub(crate) async fn image_dir(connection: &Connection, snapshotter: &str) -> Result<Option<PathBuf>> {
    let mut client = IntrospectionClient::new(connection.0.clone());
    let plugins = call("list its plugins", client.plugins(introspection::PluginsRequest {})).await?.plugins;
    let root = |kind: &str, id: &str| plugins.iter().find(|it| it.r#type == kind && it.id == id)?.exports.get("root");
    let found =
        root("io.containerd.snapshotter.v1", snapshotter).or_else(|| root("io.containerd.content.v1", "content"));
    Ok(found.map(PathBuf::from))
}

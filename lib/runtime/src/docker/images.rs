//! Docker's images. An image's author controls the size of its configuration, so a response that contains one is read
//! in bounded memory.

use std::collections::HashMap;
use std::io::{self, BufReader, Read};
use std::pin::pin;
use std::time::Duration;

use async_trait::async_trait;
use bollard::auth::DockerCredentials;
use bollard::errors::Error as ApiError;
use bollard::models::{CreateImageInfo, ImageInspect};
use bollard::query_parameters::{CreateImageOptions, ImportImageOptions, ListContainersOptions, RemoveImageOptions};
use bytes::Buf;
use futures::{TryFutureExt, TryStreamExt};
use mesolet_daemon::crash;
use mesolet_pod::Bytes;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::Docker;
use super::client::{self, call, from_api, ignore_not_found};
use crate::deadline::{DEADLINE, with_deadline};
use crate::pause::PAUSE;
use crate::traits::pull_infra_image;
use crate::{Error, Image, ImageService, OnProgress, PullProgress, RegistryAuth, Result, User, reference};

/// How long a pull may send no progress. It sends none while other pulls hold all of the daemon's download slots.
const PULL_IDLE_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_INSPECT_BYTES: usize = 2 << 20;

/// An image without its configuration.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ImageSummary {
    id: String,
    repo_tags: Option<Vec<String>>,
    repo_digests: Option<Vec<String>>,
    size: Option<i64>,
}

impl From<ImageSummary> for Image {
    fn from(image: ImageSummary) -> Self {
        let (tags, digests) = (normalize_names(image.repo_tags), normalize_names(image.repo_digests));
        Self { id: image.id, tags, digests, size: bytes(image.size), user: None }
    }
}

impl Docker {
    pub(super) fn sandbox_image(&self) -> &str {
        self.infra_image.as_ref().unwrap_or(&PAUSE.name)
    }

    pub(super) async fn ensure_sandbox_image(&self) -> Result<()> {
        let _guard = self.setup_lock.lock().await;
        if self.inspect_image(self.sandbox_image()).await?.is_some() {
            return Ok(());
        }
        if let Some(name) = &self.infra_image {
            return pull_infra_image(self, name).await;
        }
        let archive = bollard::body_full(PAUSE.docker_archive().into());
        let load = self.api.import_image(ImportImageOptions { quiet: true, platform: None }, archive, None);
        load.try_for_each(|_| async { Ok(()) }).await.map_err(from_api)
    }

    async fn inspect_image(&self, name: &str) -> Result<Option<Image>> {
        reference::check_path_safe(name)?;
        let path = format!("/images/{name}/json");
        let Some(response) = ignore_not_found(inspect_if_small(&self.api, &path).await)? else { return Ok(None) };
        let Some(ImageInspect { id, repo_tags, repo_digests, size, config, .. }) = response else {
            // An oversized image is never run, but it is reported, so that garbage collection can remove it.
            let image = ignore_not_found(get_streamed::<ImageSummary>(&self.api, &path).await)?.map(Image::from);
            self.oversized_images.lock().extend(image.as_ref().map(|image| image.id.clone()));
            return Ok(image);
        };
        let summary = ImageSummary { id: id.unwrap_or_default(), repo_tags, repo_digests, size };
        Ok(Some(Image { user: config.and_then(|config| image_user(&config.user?)), ..summary.into() }))
    }

    /// Docker would repeat an oversized configuration in every response about the container. The image must have been
    /// inspected first.
    pub(super) fn refuse_if_oversized(&self, id: &str) -> Result<()> {
        if !self.oversized_images.lock().contains(id) {
            return Ok(());
        }
        let limit = MAX_INSPECT_BYTES >> 20;
        Err(Error::Failed(format!("the image's labels and environment take more than {limit} MiB; make them smaller")))
    }

    async fn remove_unused_image(&self, id: &str) -> Result<()> {
        let Some(image) = self.inspect_image(id).await? else { return Ok(()) };
        let all = ListContainersOptions { all: true, ..Default::default() };
        let containers = self.api.list_containers(Some(all)).await.map_err(from_api)?;
        if let Some(user) = containers.into_iter().find(|container| container.image_id.as_ref() == Some(&image.id)) {
            return Err(Error::image_in_use(id, &user.id.unwrap_or_default()));
        }
        // Only force removes an image with several names at once, and force would also remove one that is now in use.
        for name in image.tags.iter().chain(&image.digests).chain([&image.id]) {
            ignore_not_found(self.api.remove_image(name, None::<RemoveImageOptions>, None).await)?;
        }
        Ok(())
    }
}

#[async_trait]
impl ImageService for Docker {
    async fn image(&self, name: &str) -> Result<Option<Image>> {
        with_deadline(DEADLINE, "inspect an image", self.inspect_image(name)).await
    }

    async fn images(&self) -> Result<Vec<Image>> {
        let listed: Vec<ImageSummary> = call("list images", get_streamed(&self.api, "/images/json")).await?;
        Ok(listed.into_iter().map(Image::from).collect())
    }

    async fn pull_image(&self, name: &str, auth: Option<&RegistryAuth>, progress: OnProgress<'_>) -> Result<()> {
        reference::check_path_safe(name)?;
        // Docker serves a pull by digest from its cache of manifests, so it would accept any credentials.
        if name.contains('@') {
            let check = self.api.inspect_registry_image(name, auth.map(credentials)).map_err(from_api);
            with_deadline(PULL_IDLE_TIMEOUT, "ask the registry about an image", check).await?;
        }
        // With no tag Docker would pull every tag.
        let options = CreateImageOptions { from_image: Some(reference::normalize(name)), ..Default::default() };
        let mut messages = pin!(self.api.create_image(Some(options), None, auth.map(credentials)).map_err(from_api));
        let mut layers = HashMap::new();
        while let Some(message) = with_deadline(PULL_IDLE_TIMEOUT, "pull an image", messages.try_next()).await? {
            if let Some(sum) = update_progress(&mut layers, message) {
                progress(sum);
            }
        }
        Ok(())
    }

    async fn remove_image(&self, id: &str) -> Result<()> {
        with_deadline(DEADLINE, "remove an image", self.remove_unused_image(id)).await
    }
}

/// Docker shortens the names of its default registry, and has a placeholder for none.
fn normalize_names(listed: Option<Vec<String>>) -> Vec<String> {
    listed.iter().flatten().filter(|name| !name.starts_with("<none>")).map(|name| reference::normalize(name)).collect()
}

/// The user in an image's `USER`, which may name a group too.
fn image_user(configured: &str) -> Option<User> {
    let user = configured.split(':').next().filter(|user| !user.is_empty())?;
    Some(user.parse().map_or_else(|_| User::Name(user.to_owned()), User::Id))
}

pub(super) fn bytes(count: Option<i64>) -> Bytes {
    Bytes(count.and_then(|count| count.try_into().ok()).unwrap_or(0))
}

fn credentials(auth: &RegistryAuth) -> DockerCredentials {
    let non_empty = |text: &String| (!text.is_empty()).then(|| text.clone());
    DockerCredentials {
        username: non_empty(&auth.username),
        password: non_empty(&auth.password),
        serveraddress: non_empty(&auth.server),
        identitytoken: non_empty(&auth.identity_token),
        registrytoken: non_empty(&auth.registry_token),
        ..Default::default()
    }
}

/// Returns the new sum, if the message is about a download.
fn update_progress(layers: &mut HashMap<String, PullProgress>, message: CreateImageInfo) -> Option<PullProgress> {
    let layer = layers.entry(message.id?).or_default();
    match message.status?.as_str() {
        "Downloading" => {
            let detail = message.progress_detail?;
            *layer = PullProgress { done: bytes(detail.current), total: bytes(detail.total.max(detail.current)) };
        }
        "Download complete" | "Pull complete" => layer.done = layer.total,
        _ => return None,
    }
    Some(layers.values().sum())
}

/// `None` if the response is longer than `MAX_INSPECT_BYTES`.
async fn inspect_if_small(api: &bollard::Docker, path: &str) -> Result<Option<ImageInspect>, ApiError> {
    let (mut body, mut whole) = (pin!(client::get(api, path)), Vec::new());
    while let Some(chunk) = body.try_next().await? {
        whole.extend_from_slice(&chunk);
        if whole.len() > MAX_INSPECT_BYTES {
            return Ok(None);
        }
    }
    Ok(Some(serde_json::from_slice(&whole)?))
}

/// Decodes the response as it arrives, so the fields that `T` lacks take no memory.
async fn get_streamed<T: DeserializeOwned + Send + 'static>(api: &bollard::Docker, path: &str) -> Result<T, ApiError> {
    let (mut body, (sender, rest)) = (pin!(client::get(api, path)), mpsc::channel(1));
    let reader = BufReader::new(ChunkReader { current: bytes::Bytes::new(), rest });
    let decoded = crash::spawn_blocking(|| serde_json::from_reader(reader));
    while let Some(chunk) = body.try_next().await?
        && sender.send(chunk).await.is_ok()
    {}
    drop(sender);
    Ok(decoded.await.map_err(io::Error::from)??)
}

struct ChunkReader {
    current: bytes::Bytes,
    rest: mpsc::Receiver<bytes::Bytes>,
}

impl Read for ChunkReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty()
            && let Some(next) = self.rest.blocking_recv()
        {
            self.current = next;
        }
        (&mut self.current).reader().read(buffer)
    }
}

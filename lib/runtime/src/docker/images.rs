//! Docker's images.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use async_trait::async_trait;
use bollard::auth::DockerCredentials;
use bollard::models::{CreateImageInfo, ImageInspect};
use bollard::query_parameters::{CreateImageOptions, ImportImageOptions, ListContainersOptions, RemoveImageOptions};
use futures::TryStreamExt;
use mesolet_pod::Bytes;
use serde::Deserialize;

use super::Docker;
use super::errors::{from_api, ignore_not_found};
use super::large_responses::{get_if_small, get_streamed};
use crate::deadline::{DEADLINE, with_deadline};
use crate::{Error, Image, ImageService, PullProgress, RegistryAuth, Result, User, reference};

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
        let [tags, digests] =
            [image.repo_tags, image.repo_digests].map(|listed| normalize_names(listed.unwrap_or_default()));
        Self { id: image.id, tags, digests, size: bytes(image.size), user: None }
    }
}

impl Docker {
    pub(super) fn sandbox_image(&self) -> &str {
        self.infra_image.as_ref().unwrap_or(&self.pause.name)
    }

    pub(super) async fn ensure_sandbox_image(&self) -> Result<()> {
        let _guard = self.setup_lock.lock().await;
        if self.inspect_image(self.sandbox_image()).await?.is_some() {
            return Ok(());
        }
        if let Some(name) = &self.infra_image {
            return self.pull_image(name, None, &|_| {}).await.map_err(|error| error.with_infra_image_context(name));
        }
        let archive = bollard::body_full(self.pause.docker_archive()?.into());
        let load = self.api.import_image(ImportImageOptions { quiet: true, platform: None }, archive, None);
        load.try_for_each(|_| async { Ok(()) }).await.map_err(from_api)
    }

    async fn inspect_image(&self, name: &str) -> Result<Option<Image>> {
        reference::check_path_safe(name)?;
        let path = format!("/images/{name}/json");
        let image = match ignore_not_found(get_if_small::<ImageInspect>(&self.api, &path, MAX_INSPECT_BYTES).await)? {
            None => return Ok(None),
            Some(Some(image)) => image,
            // An oversized image is never run, but it is reported, so that garbage collection can remove it.
            Some(None) => {
                let image = ignore_not_found(get_streamed::<ImageSummary>(&self.api, &path).await)?.map(Image::from);
                self.oversized_images.lock().extend(image.as_ref().map(|image| image.id.clone()));
                return Ok(image);
            }
        };
        Ok(Some(Image {
            id: image.id.unwrap_or_default(),
            tags: normalize_names(image.repo_tags.unwrap_or_default()),
            digests: normalize_names(image.repo_digests.unwrap_or_default()),
            size: bytes(image.size),
            user: image.config.and_then(|config| image_user(&config.user?)),
        }))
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
        let list = async { get_streamed::<Vec<ImageSummary>>(&self.api, "/images/json").await.map_err(from_api) };
        Ok(with_deadline(DEADLINE, "list images", list).await?.into_iter().map(Image::from).collect())
    }

    async fn pull_image(
        &self,
        name: &str,
        auth: Option<&RegistryAuth>,
        progress: &(dyn Fn(PullProgress) + Send + Sync),
    ) -> Result<()> {
        reference::check_path_safe(name)?;
        // Docker serves a pull by digest from its cache of manifests, so it would accept any credentials.
        if name.contains('@') {
            let check = async { self.api.inspect_registry_image(name, auth.map(credentials)).await.map_err(from_api) };
            with_deadline(PULL_IDLE_TIMEOUT, "ask the registry about an image", check).await?;
        }
        // With no tag Docker would pull every tag.
        let options = CreateImageOptions { from_image: Some(reference::normalize(name)), ..Default::default() };
        let mut messages = pin!(self.api.create_image(Some(options), None, auth.map(credentials)));
        let mut layers = LayerProgress::default();
        while let Some(message) =
            with_deadline(PULL_IDLE_TIMEOUT, "pull an image", async { messages.try_next().await.map_err(from_api) })
                .await?
        {
            if let Some(sum) = layers.update(message) {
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
fn normalize_names(listed: Vec<String>) -> Vec<String> {
    listed.iter().filter(|name| !name.starts_with("<none>")).map(|name| reference::normalize(name)).collect()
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

#[derive(Default)]
struct LayerProgress(HashMap<String, PullProgress>);

impl LayerProgress {
    /// Returns the new sum, if the message is about a download.
    fn update(&mut self, message: CreateImageInfo) -> Option<PullProgress> {
        let layer = self.0.entry(message.id?).or_default();
        match message.status?.as_str() {
            "Downloading" => {
                let detail = message.progress_detail?;
                *layer = PullProgress { done: bytes(detail.current), total: bytes(detail.total.max(detail.current)) };
            }
            "Download complete" | "Pull complete" => layer.done = layer.total,
            _ => return None,
        }
        Some(self.0.values().sum())
    }
}

//! Docker's images.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use bollard::auth::DockerCredentials;
use bollard::models::{CreateImageInfo, ImageInspect};
use bollard::query_parameters::{CreateImageOptions, ImportImageOptions, ListContainersOptions, RemoveImageOptions};
use futures::TryStreamExt;
use mesolet_pod::Bytes;
use serde::Deserialize;

use super::Docker;
use super::client::{convert, found};
use super::large_answers::{get_if_small, get_streamed};
use crate::interface::within;
use crate::{Error, Image, PullProgress, RegistryAuth, Result, User, reference};

/// How long a pull may say nothing. It is silent while other pulls hold all of the daemon's download slots.
const PULL_SILENCE: Duration = Duration::from_secs(600);
const LARGEST_DESCRIPTION: usize = 2 << 20;

/// An image without its configuration.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Summary {
    id: String,
    repo_tags: Option<Vec<String>>,
    repo_digests: Option<Vec<String>>,
    size: Option<i64>,
}

impl From<Summary> for Image {
    fn from(image: Summary) -> Self {
        let [tags, digests] = [image.repo_tags, image.repo_digests].map(|listed| names(listed.unwrap_or_default()));
        Self { id: image.id, tags, digests, size: bytes(image.size), user: None }
    }
}

impl Docker {
    pub(super) fn sandbox_image(&self) -> &str {
        self.infra_image.as_ref().unwrap_or(&self.pause.name)
    }

    pub(super) async fn provide_sandbox_image(&self) -> Result<()> {
        let _one_at_a_time = self.providing.lock().await;
        if self.inspect_image(self.sandbox_image()).await?.is_some() {
            return Ok(());
        }
        if let Some(name) = &self.infra_image {
            return self.pull(name, None, &|_| {}).await.map_err(|error| error.pulling_infra_image(name));
        }
        let archive = bollard::body_full(self.pause.docker_archive()?.into());
        let load = self.api.import_image(ImportImageOptions { quiet: true, platform: None }, archive, None);
        load.try_for_each(|_| async { Ok(()) }).await.map_err(convert)
    }

    pub(super) async fn inspect_image(&self, name: &str) -> Result<Option<Image>> {
        reference::check_path_safe(name)?;
        let path = format!("/images/{name}/json");
        let image = match found(get_if_small::<ImageInspect>(&self.api, &path, LARGEST_DESCRIPTION).await)? {
            None => return Ok(None),
            Some(Some(image)) => image,
            // It never runs, but it must be known, or it could not be collected.
            Some(None) => {
                let image = found(get_streamed::<Summary>(&self.api, &path).await)?.map(Image::from);
                self.oversized_images.lock().extend(image.as_ref().map(|image| image.id.clone()));
                return Ok(image);
            }
        };
        Ok(Some(Image {
            id: image.id.unwrap_or_default(),
            tags: names(image.repo_tags.unwrap_or_default()),
            digests: names(image.repo_digests.unwrap_or_default()),
            size: bytes(image.size),
            user: image.config.and_then(|config| image_user(&config.user?)),
        }))
    }

    /// For an image that has been inspected. Docker would repeat its configuration in every answer about a container.
    pub(super) fn refuse_if_oversized(&self, id: &str) -> Result<()> {
        if !self.oversized_images.lock().contains(id) {
            return Ok(());
        }
        let limit = LARGEST_DESCRIPTION >> 20;
        Err(Error::Failed(format!("the image's labels and environment take more than {limit} MiB; make them smaller")))
    }

    pub(super) async fn list_images(&self) -> Result<Vec<Image>> {
        let images: Vec<Summary> = get_streamed(&self.api, "/images/json").await.map_err(convert)?;
        Ok(images.into_iter().map(Image::from).collect())
    }

    pub(super) async fn pull(
        &self,
        name: &str,
        auth: Option<&RegistryAuth>,
        progress: &(dyn Fn(PullProgress) + Send + Sync),
    ) -> Result<()> {
        reference::check_path_safe(name)?;
        // Docker answers a pull by digest from its cache of manifests, so it would accept any credentials.
        if name.contains('@') {
            let ask = async { self.api.inspect_registry_image(name, auth.map(credentials)).await.map_err(convert) };
            within(PULL_SILENCE, "ask the registry about an image", ask).await?;
        }
        // With no tag Docker would pull every tag.
        let options = CreateImageOptions { from_image: Some(reference::normalize(name)), ..Default::default() };
        let mut messages = pin!(self.api.create_image(Some(options), None, auth.map(credentials)));
        let mut layers = Layers::default();
        while let Some(message) =
            within(PULL_SILENCE, "pull an image", async { messages.try_next().await.map_err(convert) }).await?
        {
            if let Some(sum) = layers.update(message) {
                progress(sum);
            }
        }
        Ok(())
    }

    pub(super) async fn delete_image(&self, id: &str) -> Result<()> {
        let Some(image) = self.inspect_image(id).await? else { return Ok(()) };
        let everything = ListContainersOptions { all: true, ..Default::default() };
        let containers = self.api.list_containers(Some(everything)).await.map_err(convert)?;
        if let Some(user) = containers.into_iter().find(|container| container.image_id.as_ref() == Some(&image.id)) {
            return Err(Error::Failed(format!(
                "the image {id} is used by the container {}",
                user.id.unwrap_or_default()
            )));
        }
        // Only force removes an image with several names at once, and force would also take one that is now in use.
        for name in image.tags.iter().chain(&image.digests).chain([&image.id]) {
            found(self.api.remove_image(name, None::<RemoveImageOptions>, None).await)?;
        }
        Ok(())
    }
}

/// Docker shortens the names of its default registry, and has a placeholder for none.
fn names(listed: Vec<String>) -> Vec<String> {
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
    let given = |text: &String| (!text.is_empty()).then(|| text.clone());
    DockerCredentials {
        username: given(&auth.username),
        password: given(&auth.password),
        serveraddress: given(&auth.server),
        identitytoken: given(&auth.identity_token),
        registrytoken: given(&auth.registry_token),
        ..Default::default()
    }
}

#[derive(Default)]
struct Layers(HashMap<String, PullProgress>);

impl Layers {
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

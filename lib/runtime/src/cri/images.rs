//! A CRI runtime's images, including the sandbox image.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::api::{call, call_optional, call_within, v1};
use super::containerd::{self, Downloads};
use super::daemon_status::DaemonStatus;
use super::{Cri, POLL_PERIOD, convert};
use crate::deadline::{DEADLINE, RETRY_PERIOD, with_deadline};
use crate::pause::PAUSE;
use crate::traits::pull_infra_image;
use crate::{Error, Image, ImageService, Labels, OnProgress, PullProgress, RegistryAuth, Result, reference};

/// CRI reports no progress, so a stalled pull looks the same as a large one.
const PULL_DEADLINE: Duration = Duration::from_secs(3600);

impl Cri {
    /// The name under which containerd looks for its sandbox image, if that is known.
    pub(super) fn sandbox_image(&self, status: &DaemonStatus) -> Option<String> {
        let name = status.sandbox_image().map(str::to_owned).or_else(|| self.missed_sandbox_image.borrow().clone());
        name.filter(|_| self.is_containerd())
    }

    /// CRI lets no caller choose the sandbox's image: containerd takes the one in its configuration, and pulls it if
    /// it is missing. So if it is missing, mesolet's image is given that name. An existing image is left alone.
    pub(super) async fn ensure_sandbox_image(&self, name: &str) -> Result<()> {
        if self.image(name).await?.is_some() {
            return Ok(());
        }
        let _guard = self.setup_lock.lock().await;
        let provide = async {
            match &self.infra_image {
                Some(image) if self.image(image).await?.is_some() => {}
                Some(image) => pull_infra_image(self, image).await?,
                None => containerd::import_pause_image(&self.connection).await?,
            }
            let source = self.infra_image.as_deref().map_or_else(|| PAUSE.name.clone(), reference::normalize);
            containerd::tag(&self.connection, &source, &reference::normalize(name)).await?;
            // CRI learns of the image from an event.
            while self.image(name).await?.is_none() {
                tokio::time::sleep(POLL_PERIOD).await;
            }
            Ok(())
        };
        with_deadline(DEADLINE, &format!("load the sandbox image {name}"), provide).await
    }

    pub(super) async fn warn_if_infra_image_is_ignored(&self, status: &DaemonStatus) -> Result<()> {
        let Some(wanted) = &self.infra_image else { return Ok(()) };
        if let Some(name) = status.sandbox_image().filter(|_| self.is_containerd()) {
            let Some(present) = self.image(name).await? else { return Ok(()) };
            if self.image(wanted).await?.is_some_and(|image| image.id == present.id) {
                return Ok(());
            }
        }
        tracing::warn!("{} uses the sandbox image in its own configuration; name {wanted} there", self.info.name);
        Ok(())
    }

    async fn report_progress(&self, layers: &mut Downloads, progress: OnProgress<'_>) -> Infallible {
        // A cancelled pull leaves downloads behind, so only those that advance are counted.
        let mut before = containerd::downloads(&self.connection).await.unwrap_or_default();
        loop {
            tokio::time::sleep(RETRY_PERIOD).await;
            let Ok(now) = containerd::downloads(&self.connection).await else { continue };
            let is_only_pull = Arc::strong_count(&self.pulls) == 2;
            let moved = now.iter().filter(|(name, layer)| is_only_pull && before.get(*name) != Some(layer));
            layers.extend(moved.map(|(name, layer)| (name.clone(), *layer)));
            for (name, layer) in layers.iter_mut() {
                layer.done = now.get(name).map_or(layer.total, |current| current.done);
            }
            progress(layers.values().sum());
            before = now;
        }
    }
}

#[async_trait]
impl ImageService for Cri {
    async fn image(&self, name: &str) -> Result<Option<Image>> {
        reference::check_path_safe(name)?;
        let request = v1::ImageStatusRequest { image: convert::image_spec(name) };
        let response = call_optional("inspect an image", self.connection.images().image_status(request)).await?;
        Ok(response.and_then(|response| response.image).map(convert::image))
    }

    async fn images(&self) -> Result<Vec<Image>> {
        let response = call("list images", self.connection.images().list_images(v1::ListImagesRequest {})).await?;
        Ok(response.images.into_iter().map(|image| Image { user: None, ..convert::image(image) }).collect())
    }

    async fn pull_image(&self, name: &str, auth: Option<&RegistryAuth>, progress: OnProgress<'_>) -> Result<()> {
        reference::check_path_safe(name)?;
        // The server is left out, as upstream does: containerd would parse it as a URL, and drop what does not match.
        let auth = auth.cloned().map(|auth| v1::AuthConfig {
            username: auth.username,
            password: auth.password,
            identity_token: auth.identity_token,
            registry_token: auth.registry_token,
        });
        let _pulling = self.pulls.clone();
        let mut client = self.connection.images();
        let pull = client.pull_image(v1::PullImageRequest { image: convert::image_spec(name), auth });
        let mut layers = Downloads::new();
        tokio::select! {
            response = call_within(PULL_DEADLINE, "pull an image", pull) => response?,
            never = self.report_progress(&mut layers, progress), if self.is_containerd() => match never {},
        };
        let total = layers.values().sum::<PullProgress>().total;
        progress(PullProgress { done: total, total });
        Ok(())
    }

    /// CRI itself would remove an image that containers use.
    async fn remove_image(&self, id: &str) -> Result<()> {
        let Some(image) = self.image(id).await? else { return Ok(()) };
        let is_this = |name: &String| *name == image.id || image.digests.contains(name) || image.tags.contains(name);
        let uses = |it: &v1::Container| is_this(&it.image_ref) || it.image.iter().any(|spec| is_this(&spec.image));
        let mut user = self.connection.containers(&Labels::new()).await?.into_iter().find(uses).map(|it| it.id);
        let sandbox_image = self.sandbox_image(&DaemonStatus::read(&self.connection).await?);
        if sandbox_image.is_some_and(|name| is_this(&reference::normalize(&name))) {
            user = user.or(self.connection.sandboxes(&Labels::new()).await?.pop().map(|it| it.id));
        }
        if let Some(user) = user {
            return Err(Error::image_in_use(id, &user));
        }
        let request = v1::RemoveImageRequest { image: convert::image_spec(&image.id) };
        call("remove an image", self.connection.images().remove_image(request)).await.map(drop)
    }
}

//! Reads, in bounded memory, responses that contain an image's configuration, whose size the image's author controls.

use std::io::{self, BufReader, Read};
use std::pin::pin;

use bollard::errors::Error as ApiError;
use bytes::{Buf, Bytes};
use futures::TryStreamExt;
use mesolet_daemon::crash;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::client;

/// `None` if the response is longer than `limit`.
pub(super) async fn get_if_small<T: DeserializeOwned>(
    api: &bollard::Docker,
    path: &str,
    limit: usize,
) -> Result<Option<T>, ApiError> {
    let (mut body, mut whole) = (pin!(client::get(api, path)), Vec::new());
    while let Some(chunk) = body.try_next().await? {
        whole.extend_from_slice(&chunk);
        if whole.len() > limit {
            return Ok(None);
        }
    }
    Ok(Some(serde_json::from_slice(&whole)?))
}

/// Decodes the response as it arrives, so the fields that `T` lacks take no memory.
pub(super) async fn get_streamed<T: DeserializeOwned + Send + 'static>(
    api: &bollard::Docker,
    path: &str,
) -> Result<T, ApiError> {
    let (mut body, (sender, rest)) = (pin!(client::get(api, path)), mpsc::channel(1));
    let reader = BufReader::new(ChunkReader { current: Bytes::new(), rest });
    let decoded = crash::spawn_blocking(|| serde_json::from_reader(reader));
    while let Some(chunk) = body.try_next().await?
        && sender.send(chunk).await.is_ok()
    {}
    drop(sender);
    Ok(decoded.await.map_err(io::Error::from)??)
}

struct ChunkReader {
    current: Bytes,
    rest: mpsc::Receiver<Bytes>,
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

//! Pods from the keys below a prefix in etcd, one manifest a key.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use hyper_util::rt::TokioIo;
use mesolet_daemon::{Backoff, tls};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio_rustls::TlsConnector;
use tonic::metadata::MetadataValue;
use tonic::transport::{Channel, Endpoint, Uri};
use tonic::{Request, Status};

use self::api::event::EventType;
use self::api::kv_client::KvClient;
use self::api::watch_client::WatchClient;
use self::api::{RangeRequest, WatchCreateRequest, WatchRequest};
use crate::catalog::ManifestRead;
use crate::publisher::{Publisher, Scan};
use crate::{ManifestScope, OpenError, Source, Update};

#[allow(unreachable_pub, clippy::all, reason = "generated")]
mod api {
    tonic::include_proto!("etcdserverpb");
}

const TIMEOUT: Duration = Duration::from_secs(10);
/// One response lists all of a node's manifests, so this limits their total size.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

pub struct EtcdSource {
    servers: Vec<EtcdServer>,
    /// Ends in a slash, so that node `a` does not take the pods of node `ab`.
    prefix: String,
    publisher: Publisher,
}

struct EtcdServer {
    host: String,
    port: u16,
    tls: Option<TlsConnector>,
}

impl EtcdSource {
    /// `servers` are members of one cluster, each `http://host:port` or `https://host:port`.
    pub fn new(
        servers: &[String],
        tls: &tls::Files,
        prefix: &str,
        scope: ManifestScope,
        state_dir: Option<&Path>,
    ) -> Result<Self, OpenError> {
        let servers = servers.iter().map(|url| EtcdServer::new(url, tls)).collect::<Result<_, _>>()?;
        let prefix = format!("{}/", prefix.trim_end_matches('/'));
        Ok(Self { servers, prefix, publisher: Publisher::new(Source::Etcd, scope, state_dir)? })
    }

    /// Sends a snapshot at first and after each change, until `updates` is closed.
    pub async fn run(self, updates: mpsc::Sender<Update>) {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
        for server in self.servers.iter().cycle() {
            let Err(status) = self.list_and_watch(server, &updates, &mut backoff).await;
            let location = format!("etcd at {}:{}", server.host, server.port);
            let scan = Scan::Failed { keep_prefix: self.prefix.clone(), location, cause: cause(&status) };
            if self.publisher.publish(scan, &updates).await.is_err() {
                return;
            }
            tokio::time::sleep(backoff.next_jittered()).await;
        }
    }

    /// Lists, and then watches from the revision of the list, so that no change falls between the two.
    async fn list_and_watch(
        &self,
        server: &EtcdServer,
        updates: &mpsc::Sender<Update>,
        backoff: &mut Backoff,
    ) -> Result<Infallible, Status> {
        let channel = server.channel()?;
        let key = self.prefix.clone().into_bytes();
        // '0' is the character after '/'.
        let range_end = [&key[..key.len() - 1], b"0"].concat();
        let mut store = KvClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let list = store.range(require_leader(RangeRequest { key: key.clone(), range_end: range_end.clone() }));
        let no_answer = |_| Status::deadline_exceeded("no answer");
        let list = tokio::time::timeout(TIMEOUT, list).await.map_err(no_answer)??.into_inner();
        let name = |key: &[u8]| String::from_utf8_lossy(key).into_owned();
        let mut manifests: BTreeMap<_, _> =
            list.kvs.into_iter().map(|kv| (name(&kv.key), ManifestRead::Bytes(kv.value))).collect();
        let publish = async |manifests: BTreeMap<_, _>| {
            self.publisher.publish(Scan::Found(manifests), updates).await.map_err(|_| Status::cancelled("stopping"))
        };
        publish(manifests.clone()).await?;

        let start_revision = list.header.unwrap_or_default().revision + 1;
        let create = WatchRequest { create_request: Some(WatchCreateRequest { key, range_end, start_revision }) };
        let mut watcher = WatchClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let mut responses =
            watcher.watch(require_leader(stream::iter([create]).chain(stream::pending()))).await?.into_inner();
        while let Some(response) = responses.message().await? {
            if response.canceled {
                return Err(Status::aborted(format!("the watch was cancelled {}", response.cancel_reason)));
            }
            backoff.reset();
            for event in response.events {
                match (event.r#type(), event.kv.unwrap_or_default()) {
                    (EventType::Put, kv) => manifests.insert(name(&kv.key), ManifestRead::Bytes(kv.value)),
                    (EventType::Delete, kv) => manifests.remove(&name(&kv.key)),
                };
            }
            publish(manifests.clone()).await?;
        }
        Err(Status::unavailable("the watch ended"))
    }
}

/// With this metadata, a member that has lost its leader fails the call and does not leave it hanging.
fn require_leader<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
    request
}

fn cause(status: &Status) -> String {
    let sources = std::iter::successors(std::error::Error::source(status), |error| error.source());
    sources.last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}

impl EtcdServer {
    fn new(url: &str, files: &tls::Files) -> Result<Self, OpenError> {
        let invalid = || OpenError::EtcdUrl(url.to_owned());
        let uri = url.parse::<Uri>().ok().filter(|uri| !url.contains('@') && uri.path() == "/").ok_or_else(invalid)?;
        let tls = match uri.scheme_str() {
            Some("https") => {
                let mut config = files.client_config()?;
                config.alpn_protocols = vec![b"h2".to_vec()];
                Some(TlsConnector::from(Arc::new(config)))
            }
            Some("http") if *files == tls::Files::default() => None,
            Some("http") => return Err(OpenError::UnusedCertificates(url.to_owned())),
            _ => return Err(invalid()),
        };
        let host = uri.host().ok_or_else(invalid)?.to_owned();
        Ok(Self { host, port: uri.port_u16().unwrap_or(2379), tls })
    }

    fn channel(&self) -> Result<Channel, Status> {
        let address = format!("{}:{}", self.host, self.port);
        let endpoint = Endpoint::from_shared(format!("http://{address}")).map_err(|e| Status::from_error(e.into()))?;
        let endpoint = endpoint.connect_timeout(TIMEOUT).http2_keep_alive_interval(TIMEOUT).keep_alive_timeout(TIMEOUT);
        let Some(tls) = self.tls.clone() else { return Ok(endpoint.connect_lazy()) };
        // The handshake is made here because tonic's own TLS cannot take a rustls configuration.
        let name = ServerName::try_from(self.host.trim_matches(['[', ']']).to_owned())
            .map_err(|e| Status::from_error(e.into()))?;
        Ok(endpoint.connect_with_connector_lazy(tower::service_fn(move |_: Uri| {
            let (tls, name, address) = (tls.clone(), name.clone(), address.clone());
            async move { tls.connect(name, TcpStream::connect(address).await?).await.map(TokioIo::new) }
        })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn certificates_are_never_silently_left_unused() {
        let files = tls::Files { ca: Some("ca.pem".into()), ..Default::default() };
        assert!(EtcdServer::new("http://127.0.0.1:2379", &files).err().unwrap().to_string().contains("write https://"));
        assert!(EtcdServer::new("127.0.0.1:2379", &tls::Files::default()).is_err());
        assert_eq!(EtcdServer::new("http://[::1]", &tls::Files::default()).unwrap().port, 2379);
    }
}

//! The flags that name a standalone kubelet's sources of pods.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use mesolet_daemon::{duration, tls};
use mesolet_kubeapi::{Connection, Rate, kubeconfig};
use mesolet_kubelet::Node;
use mesolet_podsource::{
    ApiServerSource, EtcdSource, FileSource, Header, ManifestScope, PushSource, Source, SourceContents, Update,
    UrlSource,
};
use tokio::sync::mpsc;

#[derive(clap::Args)]
#[group(id = "sources")]
#[command(next_help_heading = "Sources")]
pub(super) struct Options {
    /// Be a node of this cluster, and run the pods that are bound to it
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// A pod manifest, or a directory of them (not a KubeletConfiguration)
    #[arg(long, alias = "pod-manifest-path", value_name = "PATH")]
    config: Option<PathBuf>,
    /// How often --config is read again, besides when it is seen to change
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = duration::parse_period)]
    file_check_frequency: Duration,
    /// A URL that serves a pod manifest
    #[arg(long, value_name = "URL")]
    manifest_url: Option<String>,
    /// A header to send to --manifest-url; may be repeated
    #[arg(long, value_name = "NAME: VALUE", requires = "manifest_url")]
    manifest_url_header: Vec<Header>,
    /// The authorities to trust for --manifest-url [default: the system's]
    #[arg(long, value_name = "FILE", requires = "manifest_url")]
    manifest_url_ca_file: Option<PathBuf>,
    /// How often --manifest-url is fetched
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = duration::parse_period)]
    http_check_frequency: Duration,
    /// The members of an etcd cluster that holds manifests, separated by commas
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    etcd_servers: Vec<String>,
    /// Each key below PREFIX/NODE/ is a manifest for the node of that name
    #[arg(long, value_name = "PREFIX", default_value = "/mesolet/nodes")]
    etcd_prefix: String,
    /// The authorities to trust for etcd [default: the system's]
    #[arg(long, value_name = "FILE", requires = "etcd_servers")]
    etcd_cafile: Option<PathBuf>,
    /// The client certificate for etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd_servers", "etcd_keyfile"])]
    etcd_certfile: Option<PathBuf>,
    /// The key of --etcd-certfile
    #[arg(long, value_name = "FILE", requires = "etcd_certfile")]
    etcd_keyfile: Option<PathBuf>,
    /// The address on which to take manifests by HTTP PUT
    #[arg(long, value_name = "IP:PORT", requires = "push_token_file")]
    push_listen: Option<SocketAddr>,
    /// A file with the bearer token that a push must have
    #[arg(long, value_name = "FILE", requires = "push_listen")]
    push_token_file: Option<PathBuf>,
    /// The certificate with which --push-listen serves HTTPS
    #[arg(long, value_name = "FILE", requires_all = ["push_listen", "push_key_file"])]
    push_cert_file: Option<PathBuf>,
    /// The key of --push-cert-file
    #[arg(long, value_name = "FILE", requires = "push_cert_file")]
    push_key_file: Option<PathBuf>,
}

pub(super) struct Sources(Vec<Opened>);

enum Opened {
    File(FileSource),
    Url(UrlSource, Duration),
    Etcd(EtcdSource),
    Push(PushSource),
    ApiServer(Connection, String),
}

impl Options {
    pub(super) fn is_empty(&self) -> bool {
        self.config.is_none()
            && self.manifest_url.is_none()
            && self.etcd_servers.is_empty()
            && self.push_listen.is_none()
            && self.kubeconfig.is_none()
    }

    pub(super) async fn open(&self, node: &Node) -> anyhow::Result<Sources> {
        let (scope, store_dir) = (|| ManifestScope::Node(node.name.clone()), node.root_dir().join("sources"));
        let mut opened = Vec::new();
        if let Some(path) = &self.config {
            let source = FileSource::new(path, scope(), self.file_check_frequency, Some(&store_dir));
            opened.push(Opened::File(source.context("--config")?));
        }
        if let Some(url) = &self.manifest_url {
            let tls = tls::Files { ca: self.manifest_url_ca_file.clone(), ..Default::default() };
            let source = UrlSource::new(url, &self.manifest_url_header, &tls, scope(), Some(&store_dir));
            opened.push(Opened::Url(source.context("--manifest-url")?, self.http_check_frequency));
        }
        if !self.etcd_servers.is_empty() {
            let (ca, cert, key) = (self.etcd_cafile.clone(), self.etcd_certfile.clone(), self.etcd_keyfile.clone());
            let prefix = format!("{}/{}", self.etcd_prefix.trim_end_matches('/'), node.name);
            let source =
                EtcdSource::new(&self.etcd_servers, &tls::Files { ca, cert, key }, &prefix, scope(), Some(&store_dir));
            opened.push(Opened::Etcd(source.context("--etcd-servers")?));
        }
        if let Some((address, token_file)) = self.push_listen.zip(self.push_token_file.as_deref()) {
            let tls = self.push_cert_file.as_deref().zip(self.push_key_file.as_deref());
            let source = PushSource::bind(address, token_file, tls, scope(), &store_dir).await;
            opened.push(Opened::Push(source.context("--push-listen")?));
        }
        if let Some(path) = &self.kubeconfig {
            opened.push(Opened::ApiServer(Connection::new(kubeconfig::load(path).await?)?, node.name.clone()));
        }
        Ok(Sources(opened))
    }
}

impl Sources {
    pub(super) fn kinds(&self) -> Vec<Source> {
        self.0.iter().map(Opened::kind).collect()
    }

    pub(super) fn api_server(&self) -> Option<Connection> {
        self.0.iter().find_map(|source| match source {
            Opened::ApiServer(connection, _) => Some(connection.clone()),
            _ => None,
        })
    }

    /// Returns when the kubelet stops taking updates.
    pub(super) async fn run(self, merged: &mpsc::Sender<(Source, Update)>) {
        join_all(self.0.into_iter().map(|source| async move {
            let (kind, (sender, mut updates)) = (source.kind(), mpsc::channel(1));
            let forward = async move {
                while let Some(update) = updates.recv().await
                    && merged.send((kind, update)).await.is_ok()
                {}
            };
            tokio::join!(source.run(sender), forward);
        }))
        .await;
    }

    pub(super) async fn read_once(self) -> anyhow::Result<Vec<(Source, SourceContents)>> {
        let mut read = Vec::new();
        for source in self.0 {
            read.push(match source {
                Opened::File(source) => (Source::File, source.read_once().await),
                Opened::Url(source, _) => (Source::Url, source.read_once().await),
                other => anyhow::bail!("--runonce cannot read the {} source", other.kind()),
            });
        }
        Ok(read)
    }
}

impl Opened {
    fn kind(&self) -> Source {
        match self {
            Self::File(_) => Source::File,
            Self::Url(..) => Source::Url,
            Self::Etcd(_) => Source::Etcd,
            Self::Push(_) => Source::Push,
            Self::ApiServer(..) => Source::ApiServer,
        }
    }

    fn run(self, updates: mpsc::Sender<Update>) -> BoxFuture<'static, ()> {
        match self {
            Self::File(source) => source.run(updates).boxed(),
            Self::Url(source, check_every) => source.run(check_every, updates).boxed(),
            Self::Etcd(source) => source.run(updates).boxed(),
            Self::Push(source) => source.run(updates).boxed(),
            Self::ApiServer(connection, node) => {
                ApiServerSource::new(connection.client(Rate::UNLIMITED), &node).run(updates).boxed()
            }
        }
    }
}

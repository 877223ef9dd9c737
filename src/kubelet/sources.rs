//! The flags that name a standalone kubelet's sources of pods.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use futures::future::join_all;
use mesolet_daemon::{duration, tls};
use mesolet_kubeapi::{Connection, Rate, kubeconfig};
use mesolet_kubelet::LocalNode;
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

pub(super) struct Sources {
    opened: Vec<(Source, Opened)>,
    pub(super) api_server: Option<Connection>,
}

enum Opened {
    File(FileSource),
    Url(UrlSource, Duration),
    Etcd(EtcdSource),
    Push(PushSource),
    ApiServer(ApiServerSource),
}

impl Options {
    pub(super) fn is_empty(&self) -> bool {
        let no_file = self.config.is_none() && self.kubeconfig.is_none();
        no_file && self.manifest_url.is_none() && self.etcd_servers.is_empty() && self.push_listen.is_none()
    }

    pub(super) async fn open(&self, node: &LocalNode) -> anyhow::Result<Sources> {
        let (scope, store_dir) = (|| ManifestScope::Node(node.name.clone()), node.root_dir().join("sources"));
        let (mut opened, mut api_server) = (Vec::new(), None);
        if let Some(path) = &self.config {
            let source = FileSource::new(path, scope(), self.file_check_frequency, Some(&store_dir));
            opened.push((Source::File, Opened::File(source.context("--config")?)));
        }
        if let Some(url) = &self.manifest_url {
            let tls = tls::Files { ca: self.manifest_url_ca_file.clone(), ..Default::default() };
            let source = UrlSource::new(url, &self.manifest_url_header, &tls, scope(), Some(&store_dir));
            opened.push((Source::Url, Opened::Url(source.context("--manifest-url")?, self.http_check_frequency)));
        }
        if !self.etcd_servers.is_empty() {
            let (ca, cert, key) = (self.etcd_cafile.clone(), self.etcd_certfile.clone(), self.etcd_keyfile.clone());
            let prefix = format!("{}/{}", self.etcd_prefix.trim_end_matches('/'), node.name);
            let source =
                EtcdSource::new(&self.etcd_servers, &tls::Files { ca, cert, key }, &prefix, scope(), Some(&store_dir));
            opened.push((Source::Etcd, Opened::Etcd(source.context("--etcd-servers")?)));
        }
        if let Some((address, token_file)) = self.push_listen.zip(self.push_token_file.as_deref()) {
            let tls = self.push_cert_file.as_deref().zip(self.push_key_file.as_deref());
            let source = PushSource::bind(address, token_file, tls, scope(), &store_dir).await;
            opened.push((Source::Push, Opened::Push(source.context("--push-listen")?)));
        }
        if let Some(path) = &self.kubeconfig {
            let connection = api_server.insert(Connection::reloading(path, kubeconfig::load(path).await?)?);
            let source = ApiServerSource::new(connection.client(Rate::UNLIMITED), &node.name);
            opened.push((Source::ApiServer, Opened::ApiServer(source)));
        }
        Ok(Sources { opened, api_server })
    }
}

impl Sources {
    pub(super) fn kinds(&self) -> Vec<Source> {
        self.opened.iter().map(|(kind, _)| *kind).collect()
    }

    /// Returns when the kubelet stops taking updates.
    pub(super) async fn run(self, merged: &mpsc::Sender<(Source, Update)>) {
        let run = async |(kind, source): (Source, Opened)| {
            let (sender, mut updates) = mpsc::channel(1);
            let forward = async move {
                while let Some(update) = updates.recv().await
                    && merged.send((kind, update)).await.is_ok()
                {}
            };
            let read = async move {
                match source {
                    Opened::File(source) => source.run(sender).await,
                    Opened::Url(source, check_every) => source.run(check_every, sender).await,
                    Opened::Etcd(source) => source.run(sender).await,
                    Opened::Push(source) => source.run(sender).await,
                    Opened::ApiServer(source) => source.run(sender).await,
                }
            };
            tokio::join!(read, forward);
        };
        join_all(self.opened.into_iter().map(run)).await;
    }

    pub(super) async fn read_once(self) -> anyhow::Result<Vec<(Source, SourceContents)>> {
        let mut read = Vec::new();
        for (kind, source) in self.opened {
            read.push(match source {
                Opened::File(source) => (kind, source.read_once().await),
                Opened::Url(source, _) => (kind, source.read_once().await),
                _ => anyhow::bail!("--runonce cannot read the {kind} source"),
            });
        }
        Ok(read)
    }
}

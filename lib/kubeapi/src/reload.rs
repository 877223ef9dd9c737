//! Notices when a kubeconfig, or a certificate or key that it names, has been rewritten.

use std::path::{Path, PathBuf};
use std::time::Duration;

use kube::Config;
use tokio::time::Instant;

use crate::kubeconfig;

const CHECK_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Reloader {
    path: PathBuf,
    server: http::Uri,
    /// The kubeconfig and the files of its user, with what each held when it was last read.
    files: Vec<(PathBuf, Option<Vec<u8>>)>,
    next_check: Instant,
}

impl Reloader {
    /// `config` was loaded from `path`.
    pub(crate) fn new(path: &Path, config: &Config) -> Self {
        let user = [&config.auth_info.client_certificate, &config.auth_info.client_key];
        let paths = user.into_iter().flatten().map(Path::new).chain([path]);
        Self {
            path: path.to_owned(),
            server: config.cluster_url.clone(),
            files: paths.map(|path| (path.to_owned(), std::fs::read(path).ok())).collect(),
            next_check: Instant::now() + CHECK_INTERVAL,
        }
    }

    /// The new configuration, if a check is due and a file has changed to something usable.
    pub(crate) async fn poll(&mut self, now: Instant) -> Option<Config> {
        if now < self.next_check {
            return None;
        }
        self.next_check = now + CHECK_INTERVAL;
        let mut has_changed = false;
        for (path, content) in &mut self.files {
            has_changed |= std::mem::replace(content, std::fs::read(path).ok()) != *content;
        }
        if !has_changed {
            return None;
        }
        match kubeconfig::load(&self.path).await {
            Ok(config) if config.cluster_url == self.server => {
                tracing::info!("reloaded the credentials of {}", self.path.display());
                *self = Self::new(&self.path, &config);
                return Some(config);
            }
            // `kubectl config use-context` must not move a running program to another cluster.
            Ok(_) => tracing::warn!("{} now names another server, which only a restart follows", self.path.display()),
            Err(error) => tracing::warn!("the earlier credentials stay in use: {error}"),
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write_kubeconfig(path: &Path, port: u16) {
        let text = format!(
            "current-context: c\ncontexts: [{{name: c, context: {{cluster: k, user: u}}}}]\n\
             clusters: [{{name: k, cluster: {{server: 'https://127.0.0.1:{port}', insecure-skip-tls-verify: true}}}}]\n\
             users: [{{name: u, user: {{client-certificate: u.crt, client-key: u.key}}}}]"
        );
        std::fs::write(path, text).unwrap();
    }

    /// Writes a new certificate, and returns its key.
    fn write_certificate(dir: &Path) -> String {
        let made = rcgen::generate_simple_self_signed(["u".to_owned()]).unwrap();
        std::fs::write(dir.join("u.crt"), made.cert.pem()).unwrap();
        made.signing_key.serialize_pem()
    }

    #[tokio::test]
    async fn a_renewal_is_taken_once_both_files_are_written_and_another_server_never() {
        mesolet_daemon::tls::install_provider();
        let dir = tempfile::tempdir().unwrap();
        let (path, key_path) = (dir.path().join("kubeconfig"), dir.path().join("u.key"));
        write_kubeconfig(&path, 1);
        std::fs::write(&key_path, write_certificate(dir.path())).unwrap();
        let mut reloader = Reloader::new(&path, &kubeconfig::load(&path).await.unwrap());
        let mut reloads = async || reloader.poll(reloader.next_check).await.is_some();
        assert!(!reloads().await);
        let key = write_certificate(dir.path());
        assert!(!reloads().await);
        std::fs::write(&key_path, key).unwrap();
        assert_eq!([reloads().await, reloads().await], [true, false]);
        write_kubeconfig(&path, 2);
        assert!(!reloads().await);
    }
}

//! Which credentials to try for an image: the pod's pull secrets, then the node's Docker configuration.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use k8s_openapi::api::core::v1::{Pod, Secret};
use mesolet_config::ImagePullConfig;
use mesolet_pod::PodExt;
use mesolet_runtime::RegistryAuth;
use mesolet_runtime::reference::{DOCKER_HUB, Reference, split_port};
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::LocalNode;
use crate::events::EventRecorder;
use crate::objects::Objects;

const HELPER_TIMEOUT: Duration = Duration::from_secs(30);
const WARNING_REASON: &str = "FailedToRetrieveImagePullSecret";
const MAX_HELPER_OUTPUT: u64 = 1 << 20;
/// The key that `docker login` uses for Docker Hub.
const HUB_SERVER: &str = "https://index.docker.io/v1/";

/// No variant holds a file's contents or a helper's output, which may include a password.
#[derive(Debug, thiserror::Error)]
enum CredentialsError {
    #[error(transparent)]
    Read(#[from] io::Error),
    #[error("its type must be kubernetes.io/dockerconfigjson")]
    SecretType,
    #[error("it has no key {0}")]
    MissingKey(&'static str),
    #[error("not a Docker configuration, at line {line} column {column}")]
    Syntax { line: usize, column: usize },
    #[error("auth of {0:?} is not USER:PASSWORD in base64")]
    InvalidAuth(String),
    #[error("{0:?} is not the name of a program")]
    HelperName(String),
    #[error("cannot run {program} from PATH: {cause}")]
    RunHelper { program: String, cause: io::Error },
    #[error("{program} gave no credentials ({status}); try `echo {server} | {program} get`")]
    HelperFailed { program: String, status: ExitStatus, server: String },
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, AuthEntry>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AuthEntry {
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Password")]
    password: String,
    identitytoken: String,
    registrytoken: String,
}

/// Credentials from one of a pod's `imagePullSecrets`.
pub(super) struct PullSecret {
    pub(super) auth: RegistryAuth,
    /// The Secret's namespace, name and UID. `None` if it has no UID: anyone could then create an identical one.
    pub(super) identity: Option<String>,
}

/// The pod's credentials for the image, in the order to try them. An unusable Secret only raises a warning, because the
/// pull may not need it.
pub(super) async fn for_pod(
    pod: &Pod,
    image: &Reference,
    objects: &dyn Objects,
    events: &EventRecorder,
) -> Vec<PullSecret> {
    let (mut found, mut missing) = (Vec::new(), Vec::new());
    let names = pod.pod_spec().image_pull_secrets.iter().flatten().map(|secret| secret.name.as_str());
    for name in names.filter(|name| !name.is_empty()) {
        let Ok(Some(secret)) = objects.secret(name).await else {
            missing.push(name);
            continue;
        };
        let identity = secret.metadata.uid.as_ref().map(|uid| format!("{}/{name}/{uid}", pod.full_name().namespace));
        match parse_secret(&secret).and_then(|config| config.matching(image)) {
            Ok(all) => found.extend(all.into_iter().map(|auth| PullSecret { auth, identity: identity.clone() })),
            Err(cause) => events.warning(WARNING_REASON, format!("Image pull secret {name:?} cannot be used: {cause}")),
        }
    }
    if !missing.is_empty() {
        let problem = format!("Unable to retrieve some image pull secrets ({})", missing.join(", "));
        events.warning(WARNING_REASON, format!("{problem}; attempting to pull the image may not succeed."));
    }
    found
}

/// Like [`for_pod`], for the node's credentials, which every pod may use.
pub(super) async fn for_node(file: Option<PathBuf>, image: &Reference, events: &EventRecorder) -> Vec<RegistryAuth> {
    let Some(path) = file else { return Vec::new() };
    let mut found = read_node_credentials(&path, image).await.unwrap_or_else(|cause| {
        events.warning(WARNING_REASON, format!("The credentials in {} cannot be used: {cause}", path.display()));
        Vec::new()
    });
    found.dedup();
    found
}

pub(super) fn config_file(node: &LocalNode, config: &ImagePullConfig) -> Option<PathBuf> {
    if let Some(dir) = &config.docker_config {
        return Some(dir.join("config.json"));
    }
    // If `HOME` is not set, `home_dir` reads the password file.
    let homes = || std::env::home_dir().into_iter().chain([PathBuf::from("/")]);
    let root = || [node.root_dir().to_owned()].into_iter();
    let dirs = root().chain(std::env::var_os("DOCKER_CONFIG").map(PathBuf::from));
    let current = dirs.chain(homes().map(|home| home.join(".docker"))).map(|dir| dir.join("config.json"));
    current.chain(root().chain(homes()).map(|dir| dir.join(".dockercfg"))).find(|file| file.is_file())
}

async fn read_node_credentials(path: &Path, image: &Reference) -> Result<Vec<RegistryAuth>, CredentialsError> {
    let bytes = tokio::fs::read(path).await?;
    let config = DockerConfig::parse(&bytes, path.ends_with(".dockercfg"))?;
    let mut found = config.matching(image)?;
    if let Some(helper) = config.helper(image) {
        match run_helper(helper, image).await {
            Ok(credentials) => _ = found.splice(..0, credentials),
            Err(cause) if found.is_empty() => return Err(cause),
            Err(cause) => tracing::warn!("{cause}"),
        }
    }
    Ok(found)
}

/// Credential helpers that a Secret names are never run: that would let a pod's author run programs on the node.
fn parse_secret(secret: &Secret) -> Result<DockerConfig, CredentialsError> {
    let (key, legacy) = match secret.type_.as_deref() {
        Some("kubernetes.io/dockerconfigjson") => (".dockerconfigjson", false),
        Some("kubernetes.io/dockercfg") => (".dockercfg", true),
        _ => return Err(CredentialsError::SecretType),
    };
    let data = secret.data.as_ref().and_then(|data| data.get(key)).ok_or(CredentialsError::MissingKey(key))?;
    DockerConfig::parse(&data.0, legacy)
}

impl DockerConfig {
    fn parse(bytes: &[u8], legacy: bool) -> Result<Self, CredentialsError> {
        let parsed = match legacy {
            true => serde_json::from_slice(bytes).map(|auths| Self { auths, ..Self::default() }),
            false => serde_json::from_slice(bytes),
        };
        // serde's own message may quote a password.
        parsed.map_err(|error| CredentialsError::Syntax { line: error.line(), column: error.column() })
    }

    /// The credentials that apply to the image, most specific first.
    fn matching(&self, image: &Reference) -> Result<Vec<RegistryAuth>, CredentialsError> {
        let mut entries: Vec<_> = self.auths.iter().filter(|(key, _)| key_matches(key, image)).collect();
        entries.sort_by_key(|(key, _)| std::cmp::Reverse(split_key(key)));
        let mut found = Vec::new();
        for (key, entry) in entries {
            let (username, password) = match entry.auth.trim() {
                "" => (entry.username.clone(), entry.password.clone()),
                encoded => user_and_password(encoded).ok_or_else(|| CredentialsError::InvalidAuth(key.clone()))?,
            };
            let (identity_token, registry_token) = (entry.identitytoken.clone(), entry.registrytoken.clone());
            // `docker login` leaves an empty entry for a registry whose credentials are in a helper.
            if [&username, &password, &identity_token, &registry_token].iter().any(|field| !field.is_empty()) {
                found.push(RegistryAuth { server: server(image), username, password, identity_token, registry_token });
            }
        }
        Ok(found)
    }

    fn helper(&self, image: &Reference) -> Option<&str> {
        let specific = self.cred_helpers.iter().find(|(key, _)| key_matches(key, image)).map(|(_, helper)| helper);
        Some(specific.unwrap_or(&self.creds_store).as_str()).filter(|helper| !helper.is_empty())
    }
}

fn user_and_password(encoded: &str) -> Option<(String, String)> {
    let encoded: String = encoded.trim_end_matches('=').split_whitespace().collect();
    let decoded = String::from_utf8(STANDARD_NO_PAD.decode(encoded).ok()?).ok()?;
    decoded.split_once(':').map(|(user, password)| (user.to_owned(), password.to_owned()))
}

fn server(image: &Reference) -> String {
    if image.registry == DOCKER_HUB { HUB_SERVER.to_owned() } else { image.registry.clone() }
}

/// Splits a key of `auths` into a registry and a path prefix.
fn split_key(key: &str) -> (&str, &str) {
    let key = key.strip_prefix("https://").or(key.strip_prefix("http://")).unwrap_or(key);
    let (registry, path) = key.split_once('/').unwrap_or((key, ""));
    let path = path.strip_prefix("v1/").or(path.strip_prefix("v2/")).unwrap_or(path);
    (if matches!(registry, "index.docker.io" | "registry-1.docker.io") { DOCKER_HUB } else { registry }, path)
}

fn key_matches(key: &str, image: &Reference) -> bool {
    let (registry, path) = split_key(key);
    let ((pattern, port), (host, image_port)) = (split_port(registry), split_port(&image.registry));
    port == image_port
        && image.path.starts_with(path)
        && pattern.split('.').count() == host.split('.').count()
        && pattern.split('.').zip(host.split('.')).all(|(pattern, label)| glob(pattern, label))
}

fn glob(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(start).and_then(|text| text.strip_suffix(end));
    inner.and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1))).is_some()
}

async fn run_helper(helper: &str, image: &Reference) -> Result<Option<RegistryAuth>, CredentialsError> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct HelperOutput {
        username: String,
        secret: String,
    }

    let (program, server) = (format!("docker-credential-{helper}"), server(image));
    if helper.contains('/') {
        return Err(CredentialsError::HelperName(program));
    }
    let run = async {
        let mut command = tokio::process::Command::new(&program);
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
        let mut child = command.spawn()?;
        let mut output = Vec::new();
        if let (Some(mut stdin), Some(stdout)) = (child.stdin.take(), child.stdout.take()) {
            // A helper may exit without reading its input.
            _ = stdin.write_all(server.as_bytes()).await;
            drop(stdin);
            stdout.take(MAX_HELPER_OUTPUT).read_to_end(&mut output).await?;
        }
        io::Result::Ok((child.wait().await?, output))
    };
    let result = tokio::time::timeout(HELPER_TIMEOUT, run).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    let (status, output) = result.map_err(|cause| CredentialsError::RunHelper { program: program.clone(), cause })?;
    match serde_json::from_slice::<HelperOutput>(&output) {
        _ if output.starts_with(b"credentials not found") => Ok(None),
        Ok(HelperOutput { username, secret }) if status.success() => Ok(match username.as_str() {
            _ if secret.is_empty() => None,
            "<token>" => Some(RegistryAuth { server, identity_token: secret, ..RegistryAuth::default() }),
            _ => Some(RegistryAuth { server, username, password: secret, ..RegistryAuth::default() }),
        }),
        _ => Err(CredentialsError::HelperFailed { program, status, server }),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_key_matches_only_its_host_port_and_path() {
        for (key, image, matches) in [
            ("https://index.docker.io/v1/", "nginx", true),
            ("docker.io", "r.example/nginx", false),
            ("http://r.example/v2/", "r.example/a", true),
            ("r.example", "r.example:5000/a", false),
            ("r.example", "r.example.evil/a", false),
            ("*.example", "r.example/a", true),
            ("*.example", "a.r.example/a", false),
            ("r*-*x.example", "r1-2x.example/a", true),
            ("r*-*x.example", "r12x.example/a", false),
            ("r.example/team", "r.example/team/a", true),
            ("r.example/team", "r.example/other/a", false),
        ] {
            assert_eq!(key_matches(key, &image.parse().unwrap()), matches, "{key} {image}");
        }
    }

    #[test]
    fn the_most_specific_credentials_come_first() {
        let auths = json!({
            "*.example": {"username": "any", "password": "1"}, "https://r.example": {"auth": "aG9zdDphOmI="},
            "r.example/team": {"username": "team", "password": "3"}, "r.example/t": {}, "other": {"auth": "!"},
        });
        for (file, legacy) in [(json!({"auths": auths}), false), (auths, true)] {
            let config = DockerConfig::parse(file.to_string().as_bytes(), legacy).unwrap();
            let found = config.matching(&"r.example/team/a".parse().unwrap()).unwrap();
            let found: Vec<_> = found.iter().map(|auth| (&auth.username[..], &auth.password[..])).collect();
            assert_eq!(found, [("team", "3"), ("host", "a:b"), ("any", "1")]);
        }
    }

    #[test]
    fn an_error_never_quotes_the_file() {
        let error = DockerConfig::parse(br#"{"auths": {"r": "hunter2"}}"#, false).err().unwrap();
        assert_eq!(error.to_string(), "not a Docker configuration, at line 1 column 25");
    }

    #[test]
    fn a_registrys_own_helper_wins_over_the_store() {
        let config =
            DockerConfig::parse(br#"{"credsStore": "pass", "credHelpers": {"r.example": "own"}}"#, false).unwrap();
        let helper = |image: &str| config.helper(&image.parse().unwrap());
        assert_eq!((helper("r.example/a"), helper("a")), (Some("own"), Some("pass")));
    }
}

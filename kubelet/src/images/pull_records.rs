//! Decides which pods may use an image that is already on the node, as upstream's `NeverVerifyPreloadedImages` does.
//!
//! A pod may use an image that this node pulled only if it has the credentials that pulled it from that repository. Any
//! pod may use a *preloaded* image, which came some other way. This is a stored format: later versions may only add
//! fields.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use mesolet_runtime::reference::{Reference, normalize};
use mesolet_runtime::{Image, RegistryAuth};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::credentials::PullSecret;

const VERSION: u32 = 1;
/// The most credential hashes kept for each image and repository. A pod whose hash was dropped pulls again.
const MAX_HASHES: usize = 200;
/// How long a runtime may continue a pull after its caller has gone.
const ABANDONED_PULL_TIMEOUT: SignedDuration = SignedDuration::from_secs(60);

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct PullRecords {
    version: u32,
    /// By image ID.
    pulled: BTreeMap<String, PulledImage>,
    /// By normalized name. An intent is saved before its pull begins, so that after a crash the image is not mistaken
    /// for a preloaded one.
    intents: BTreeMap<String, PullIntent>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct PulledImage {
    repositories: BTreeMap<String, RepositoryAccess>,
    #[serde(skip)]
    updated: Timestamp,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct RepositoryAccess {
    /// The image was pulled with no credentials, or with the node's.
    everyone: bool,
    /// Hashes of credentials, oldest first. The Secrets that held them are hashed too, so that a password can be
    /// rotated.
    hashes: Vec<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct PullIntent {
    /// The ID of the preloaded image that had the name before.
    preloaded: Option<String>,
    /// How many pulls of this name are in flight.
    #[serde(skip)]
    pulls: usize,
    /// When a pull last ended with its outcome unknown.
    #[serde(skip)]
    abandoned: Option<Timestamp>,
}

impl Default for PullRecords {
    fn default() -> Self {
        Self { version: VERSION, pulled: BTreeMap::new(), intents: BTreeMap::new() }
    }
}

impl PullRecords {
    pub(super) fn parse(bytes: &[u8], now: Timestamp) -> serde_json::Result<Self> {
        let mut records: Self = serde_json::from_slice(bytes)?;
        records.intents.values_mut().for_each(|intent| intent.abandoned = Some(now));
        Ok(Self { version: VERSION, ..records })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pulled.is_empty() && self.intents.is_empty()
    }

    /// Whether this node has pulled the image, or may have.
    pub(super) fn was_pulled(&self, image: &Image) -> bool {
        self.pulled.contains_key(&image.id)
            || self.intents.iter().any(|(name, intent)| intent.may_have_pulled(name, image))
    }

    pub(super) fn is_public(&self, image: &Image, name: &Reference) -> bool {
        let record = self.pulled.get(&image.id);
        record.and_then(|record| record.repositories.get(&name.repository())).is_some_and(|access| access.everyone)
    }

    /// Checks whether one of the Secrets gives access to the image. Returns `None` if none does, and otherwise whether
    /// the records changed.
    pub(super) fn authorize(&mut self, image: &Image, name: &Reference, secrets: &[PullSecret]) -> Option<bool> {
        let access = self.pulled.get_mut(&image.id)?.repositories.get_mut(&name.repository())?;
        let secret_hash = |secret: &PullSecret| secret.identity.as_ref().map(|it| hash(&image.id, &["secret", it]));
        let is_known = |hash: &String| access.hashes.contains(hash);
        // New credentials in a known Secret are not recorded, because the registry has not accepted them yet.
        match secrets.iter().find(|secret| is_known(&credentials_hash(&image.id, &secret.auth))) {
            Some(secret) => Some(secret_hash(secret).is_some_and(|hash| access.add(hash))),
            None => secrets.iter().filter_map(secret_hash).any(|hash| is_known(&hash)).then_some(false),
        }
    }

    /// `preloaded` is the ID of the preloaded image that has the name now.
    pub(super) fn begin_pull(&mut self, name: &Reference, preloaded: Option<String>) {
        self.intents.entry(name.to_string()).or_insert(PullIntent { preloaded, ..PullIntent::default() }).pulls += 1;
    }

    /// `abandoned` is the current time if the runtime may still finish the pull, or if its image was not recorded.
    pub(super) fn end_pull(&mut self, name: &Reference, abandoned: Option<Timestamp>) {
        let name = name.to_string();
        let Some(intent) = self.intents.get_mut(&name) else { return };
        (intent.pulls, intent.abandoned) = (intent.pulls.saturating_sub(1), abandoned.or(intent.abandoned));
        if intent.pulls == 0 && intent.abandoned.is_none() {
            self.intents.remove(&name);
        }
    }

    /// `secret` is `None` for credentials that every pod of the node has.
    pub(super) fn record(&mut self, id: &str, name: &Reference, secret: Option<&RegistryAuth>, now: Timestamp) {
        let record = self.pulled.entry(id.to_owned()).or_default();
        record.updated = now;
        let access = record.repositories.entry(name.repository()).or_default();
        match secret {
            Some(auth) => _ = access.add(credentials_hash(id, auth)),
            None => *access = RepositoryAccess { everyone: true, hashes: Vec::new() },
        }
    }

    /// `present` lists all images at `now`. Records the images of abandoned pulls, and drops the records of images that
    /// are gone. Returns whether anything changed.
    pub(super) fn reconcile(&mut self, present: &[Image], now: Timestamp) -> bool {
        let count = self.pulled.len();
        self.pulled.retain(|id, record| record.updated >= now || present.iter().any(|image| image.id == *id));
        let mut changed = self.pulled.len() != count;
        self.intents.retain(|name, intent| {
            let Some(abandoned) = intent.abandoned else { return true };
            for image in present.iter().filter(|image| intent.matches_name(name, image)) {
                changed |= !self.pulled.contains_key(&image.id);
                self.pulled.entry(image.id.clone()).or_default().updated = now;
            }
            let keep = intent.pulls > 0 || now.duration_since(abandoned) < ABANDONED_PULL_TIMEOUT;
            changed |= !keep;
            keep
        });
        changed
    }
}

impl PullIntent {
    /// Whether the image has this intent's name, and is not the preloaded image that had it before.
    fn matches_name(&self, name: &str, image: &Image) -> bool {
        self.preloaded.as_ref() != Some(&image.id)
            && image.tags.iter().chain(&image.digests).any(|it| normalize(it) == name)
    }

    /// Also matches an untagged image: a runtime stores an image just before it tags it, and a pod can name it by ID.
    fn may_have_pulled(&self, name: &str, image: &Image) -> bool {
        let is_of_repository = |digest: &String| {
            let repositories = [digest.as_str(), name].map(|it| it.parse().ok().map(|it: Reference| it.repository()));
            repositories[0] == repositories[1]
        };
        let is_untagged = image.tags.is_empty() && image.digests.iter().all(is_of_repository);
        self.matches_name(name, image) || is_untagged && self.preloaded.as_ref() != Some(&image.id)
    }
}

impl RepositoryAccess {
    /// Returns whether the hash is new.
    fn add(&mut self, hash: String) -> bool {
        let is_new = !self.everyone && !self.hashes.contains(&hash);
        self.hashes.extend(is_new.then_some(hash));
        self.hashes.drain(..self.hashes.len().saturating_sub(MAX_HASHES));
        is_new
    }
}

fn credentials_hash(id: &str, auth: &RegistryAuth) -> String {
    hash(id, &["credentials", &auth.username, &auth.password, &auth.identity_token, &auth.registry_token])
}

/// The image's ID is the salt.
fn hash(id: &str, parts: &[&str]) -> String {
    hex::encode(Sha256::digest(serde_json::json!([id, parts]).to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> Reference {
        text.parse().unwrap()
    }

    fn image(id: &str, tags: &[&str]) -> Image {
        Image { id: id.to_owned(), tags: tags.iter().map(|tag| tag.to_string()).collect(), ..Image::default() }
    }

    fn secret(password: &str, identity: Option<&str>) -> [PullSecret; 1] {
        let auth = RegistryAuth { username: "ann".into(), password: password.into(), ..RegistryAuth::default() };
        [PullSecret { auth, identity: identity.map(str::to_owned) }]
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn restarted(records: &PullRecords, now: Timestamp) -> PullRecords {
        PullRecords::parse(&serde_json::to_vec(records).unwrap(), now).unwrap()
    }

    #[test]
    fn an_image_needs_the_credentials_that_pulled_it_from_that_repository() {
        let (mut records, app, tag) = (PullRecords::default(), image("i", &["r.x/app:1"]), name("r.x/app:1"));
        records.record("i", &tag, Some(&secret("right", None)[0].auth), at(1));
        assert_eq!(records.authorize(&app, &tag, &secret("right", Some("a"))), Some(true));
        let mut records = restarted(&records, at(2));
        let mut allows = |text, secrets: &[PullSecret]| records.authorize(&app, &name(text), secrets).is_some();
        assert!(allows("r.x/app:2", &secret("right", None)));
        assert!(allows("r.x/app:1", &secret("rotated", Some("a"))));
        assert!(!allows("r.x/app:1", &secret("rotated", Some("b"))));
        assert!(!allows("r.x/other:1", &secret("right", None)));
        assert!(!allows("r.x/app:1", &[]));
    }

    #[test]
    fn an_anonymous_pull_makes_an_image_public_for_that_repository_only() {
        let (mut records, app, tag) = (PullRecords::default(), image("i", &["r.x/app:1"]), name("r.x/app:1"));
        records.record("i", &tag, Some(&secret("right", None)[0].auth), at(1));
        assert!(!records.is_public(&app, &tag));
        records.record("i", &tag, None, at(3));
        assert!(records.is_public(&app, &tag) && !records.is_public(&app, &name("r.x/other:1")));
    }

    #[test]
    fn the_record_of_a_removed_image_is_dropped() {
        let mut records = PullRecords::default();
        records.record("i", &name("r.x/app:1"), None, at(3));
        assert!(records.reconcile(&[], at(4)) && records.is_empty());
    }

    #[test]
    fn the_image_of_a_pull_that_a_crash_interrupted_is_not_preloaded() {
        let (mut records, tag) = (PullRecords::default(), name("app:1"));
        let [old, new] = ["old", "new"].map(|id| image(id, &["docker.io/library/app:1"]));
        records.begin_pull(&tag, Some("old".to_owned()));
        let mut records = restarted(&records, at(0));
        assert!(records.was_pulled(&new) && records.was_pulled(&image("new", &[])));
        assert!(!records.was_pulled(&old) && !records.was_pulled(&image("other", &["app:2"])));
        assert!(records.reconcile(std::slice::from_ref(&new), at(61)));
        assert!(records.intents.is_empty() && records.was_pulled(&new) && !records.is_public(&new, &tag));
    }

    #[test]
    fn an_image_that_is_loaded_after_a_failed_pull_is_preloaded() {
        let (mut records, tag, app) = (PullRecords::default(), name("r.x/app:1"), image("i", &["r.x/app:1"]));
        records.begin_pull(&tag, None);
        records.begin_pull(&tag, None);
        records.end_pull(&tag, None);
        assert!(records.was_pulled(&app));
        records.end_pull(&tag, None);
        assert!(!records.was_pulled(&app));
    }

    #[test]
    fn version_1_round_trips() {
        let hash = "294f59c819a4479c3d155775e32cf957fcf41f781facf0240a695d5889b00220";
        let stored = serde_json::json!({
            "version": 1,
            "pulled": {"i": {"repositories": {"r.x/app": {"everyone": false, "hashes": [hash]}}}},
            "intents": {"r.x/app:2": {"preloaded": null}},
        });
        let mut records = PullRecords::parse(stored.to_string().as_bytes(), at(0)).unwrap();
        assert_eq!(records.authorize(&image("i", &[]), &name("r.x/app:1"), &secret("right", None)), Some(false));
        assert_eq!(serde_json::to_value(&records).unwrap(), stored);
    }
}

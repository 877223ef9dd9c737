//! The parts of an image's name.

use crate::{Error, Result, User};

/// `name` with its registry, and with either a tag or a digest: how containerd stores it.
pub(crate) fn qualified(name: &str) -> String {
    let name = match name.split_once('/') {
        None => format!("docker.io/library/{name}"),
        Some(("docker.io", path)) if !path.contains('/') => format!("docker.io/library/{path}"),
        Some((host, _)) if host == "localhost" || host.contains(['.', ':']) => name.to_owned(),
        Some(_) => format!("docker.io/{name}"),
    };
    match name.split_once('@') {
        Some((tagged, digest)) => format!("{}@{digest}", without_tag(tagged)),
        None if without_tag(&name) == name => format!("{name}:latest"),
        None => name,
    }
}

fn without_tag(name: &str) -> &str {
    match name.rsplit_once(':') {
        Some((repository, tag)) if !tag.contains('/') => repository,
        _ => name,
    }
}

/// Docker's API takes the name as a part of the request's path, so it must not be able to mean anything else there.
pub(crate) fn check(name: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@+[]".contains(c);
    if name.chars().all(allowed) && name.split('/').all(|part| !matches!(part, "" | "." | "..")) {
        return Ok(());
    }
    Err(Error::Failed(format!("{name:?} is not an image name: write it as [REGISTRY/]NAME[:TAG][@DIGEST]")))
}

/// The user in an image's `USER`, which may name a group too.
pub(crate) fn user(configured: &str) -> Option<User> {
    let user = configured.split(':').next().filter(|user| !user.is_empty())?;
    Some(user.parse().map_or_else(|_| User::Name(user.to_owned()), User::Id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gains_its_registry_and_exactly_one_version() {
        for (name, expected) in [
            ("pause", "docker.io/library/pause:latest"),
            ("docker.io/pause:1", "docker.io/library/pause:1"),
            ("team/pause:1", "docker.io/team/pause:1"),
            ("localhost:5000/pause", "localhost:5000/pause:latest"),
            ("example.test/a/pause:1@sha256:ab", "example.test/a/pause@sha256:ab"),
        ] {
            assert_eq!(qualified(name), expected);
        }
    }

    #[test]
    fn a_name_cannot_change_the_request_that_carries_it() {
        for name in ["", "../containers/x", "a?b", "a#b", "a%2f", "a b", "/a", "a\\b"] {
            assert!(check(name).is_err(), "{name:?}");
        }
        assert_eq!(check("localhost:1/a_b/c.d:e-f@sha256:00"), Ok(()));
    }
}

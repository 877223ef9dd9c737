//! URLs as Go's `net/url` reads them. The `url` crate follows browsers, which resolve `..`, turn `\` into `/` and escape
//! queries, so a server would be asked for another path than upstream asks for.

use std::fmt::{self, Write};

/// Its parts are kept escaped.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Url {
    pub(super) scheme: String,
    /// What follows the scheme if that is not a `/`. Such a URL has no host.
    opaque: String,
    user: Option<String>,
    /// With the port, if it has one.
    pub(super) host: String,
    path: String,
    query: Option<String>,
    fragment: String,
}

impl Url {
    /// The URL of a handler. `path` is read as a URL whose scheme and host are replaced, or else taken literally.
    pub(super) fn of_handler(scheme: &str, address: &str, path: &str) -> Result<Self, String> {
        let mut url = Self::parse(path).unwrap_or_else(|_| Self { path: escape(path.as_bytes()), ..Self::default() });
        url.scheme = scheme.to_owned();
        if url.opaque.is_empty() {
            url.host = address.to_owned();
            if !url.path.is_empty() && !url.path.starts_with('/') {
                url.path.insert(0, '/');
            }
            check_host(address).map_err(|cause| format!("parse \"{url}\": {cause}"))?;
        }
        Ok(url)
    }

    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let (text, fragment) = text.split_once('#').unwrap_or((text, ""));
        if text.contains(|c: char| c.is_ascii_control()) {
            return Err("net/url: invalid control character in URL".to_owned());
        }
        unescape(fragment)?;
        let is_scheme = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.bytes().all(|c| is_one_of(c, b"+-."))
        };
        let (scheme, rest) = text.split_once(':').filter(|(name, _)| is_scheme(name)).unwrap_or(("", text));
        let (mut rest, query) = rest.split_once('?').map_or((rest, None), |(rest, query)| (rest, Some(query)));
        let (query, fragment) = (query.map(str::to_owned), fragment.to_owned());
        let mut url = Self { scheme: scheme.to_ascii_lowercase(), query, fragment, ..Self::default() };
        if !rest.starts_with('/') && !scheme.is_empty() {
            return Ok(Self { opaque: rest.to_owned(), ..url });
        }
        if rest.split('/').next().is_some_and(|first| first.contains(':')) {
            return Err("first path segment in URL cannot contain colon".to_owned());
        }
        if let Some(after) = rest.strip_prefix("//").filter(|after| !scheme.is_empty() || !after.starts_with('/')) {
            let authority;
            (authority, rest) = after.split_at(after.find('/').unwrap_or(after.len()));
            let (user, host) = authority.rsplit_once('@').map_or((None, authority), |(user, host)| (Some(user), host));
            check_host(host)?;
            if user.is_some_and(|user| !user.bytes().all(|c| is_one_of(c, b"-._:~!$&'()*+,;=%@"))) {
                return Err("net/url: invalid userinfo".to_owned());
            }
            unescape(user.unwrap_or_default())?;
            (url.user, url.host) = (user.map(str::to_owned), host.to_owned());
        }
        // A path keeps its own escapes only if nothing else in it needs one.
        let decoded = unescape(rest)?;
        let is_escaped = rest.bytes().all(|c| is_one_of(c, UNESCAPED) || b"!'()*[]%".contains(&c));
        url.path = if is_escaped { rest.to_owned() } else { escape(&decoded) };
        Ok(url)
    }

    /// The URL that `reference`, from a `Location` header, means on this page.
    pub(super) fn resolve(&self, mut reference: Self) -> Self {
        let is_local = reference.scheme.is_empty() && reference.host.is_empty() && reference.user.is_none();
        if reference.scheme.is_empty() {
            reference.scheme.clone_from(&self.scheme);
        }
        if is_local {
            (reference.user, reference.host) = (self.user.clone(), self.host.clone());
            if reference.path.is_empty() {
                reference.path.clone_from(&self.path);
                reference.query = reference.query.or_else(|| self.query.clone());
            } else if !reference.path.starts_with('/') {
                reference.path.insert_str(0, &self.path[..self.path.rfind('/').map_or(0, |slash| slash + 1)]);
            }
        }
        Self { path: without_dot_segments(&reference.path), ..reference }
    }

    /// The host without its port or brackets, and the port, which may be empty.
    pub(super) fn host_and_port(&self) -> (&str, &str) {
        let split = self.host.rsplit_once(':').filter(|(_, port)| port.bytes().all(|c| c.is_ascii_digit()));
        let (name, port) = split.unwrap_or((&self.host, ""));
        (name.trim_matches(['[', ']']), port)
    }

    pub(super) fn request_target(&self) -> String {
        let path = if self.path.is_empty() { "/" } else { &self.path };
        self.query.as_ref().map_or_else(|| path.to_owned(), |query| format!("{path}?{query}"))
    }

    /// `user:password`, unescaped.
    pub(super) fn credentials(&self) -> Option<Vec<u8>> {
        let user = self.user.as_ref()?;
        unescape(&if user.contains(':') { user.clone() } else { format!("{user}:") }).ok()
    }
}

/// Leaves out the credentials.
impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.opaque.is_empty() {
            true => write!(f, "{}://{}{}", self.scheme, self.host, self.path)?,
            false => write!(f, "{}:{}", self.scheme, self.opaque)?,
        }
        if let Some(query) = &self.query {
            write!(f, "?{query}")?;
        }
        if self.fragment.is_empty() { Ok(()) } else { write!(f, "#{}", self.fragment.escape_default()) }
    }
}

/// What a path may hold beside letters and digits.
const UNESCAPED: &[u8] = b"-_.~$&+,/:;=@";

/// Whether the byte is a letter, a digit or one of `others`.
pub(super) fn is_one_of(byte: u8, others: &[u8]) -> bool {
    byte.is_ascii_alphanumeric() || others.contains(&byte)
}

fn escape(path: &[u8]) -> String {
    let mut escaped = String::new();
    for &byte in path {
        _ = if is_one_of(byte, UNESCAPED) { escaped.write_char(byte.into()) } else { write!(escaped, "%{byte:02X}") };
    }
    escaped
}

fn unescape(text: &str) -> Result<Vec<u8>, String> {
    let mut parts = text.split('%');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let byte = part.get(..2).and_then(|digits| hex::decode(digits).ok());
        let invalid = || format!("invalid URL escape \"%{}\"", String::from_iter(part.chars().take(2)));
        bytes.extend(byte.ok_or_else(invalid)?.iter().chain(&part.as_bytes()[2..]));
    }
    Ok(bytes)
}

fn check_host(host: &str) -> Result<(), String> {
    let port = match host.rsplit_once('[') {
        Some((_, rest)) => {
            let (address, port) = rest.rsplit_once(']').ok_or("missing ']' in host")?;
            let address = address.split('%').next().unwrap_or_default();
            address
                .parse::<std::net::Ipv6Addr>()
                .map_err(|_| format!("invalid host: {address:?} is no IPv6 address"))?;
            port
        }
        None => {
            if let Some(invalid) = host.bytes().find(|c| c.is_ascii() && !is_one_of(*c, b"-_.~!$&'()*+,;=:]<>\"")) {
                return Err(format!("invalid character \"{}\" in host name", char::from(invalid)));
            }
            host.rfind(':').map_or("", |colon| &host[colon..])
        }
    };
    let is_port = port.strip_prefix(':').is_some_and(|digits| digits.bytes().all(|c| c.is_ascii_digit()));
    if port.is_empty() || is_port { Ok(()) } else { Err(format!("invalid port {port:?} after host")) }
}

fn without_dot_segments(path: &str) -> String {
    if path.is_empty() {
        return String::new();
    }
    let mut kept = Vec::new();
    for segment in path.strip_prefix('/').unwrap_or(path).split('/') {
        match segment {
            "." => {}
            ".." => _ = kept.pop(),
            _ => kept.push(segment),
        }
    }
    if matches!(path.rsplit('/').next(), Some("." | "..")) {
        kept.push("");
    }
    format!("/{}", kept.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(path: &str) -> Url {
        Url::of_handler("http", "10.0.0.1:80", path).unwrap()
    }

    /// The targets are those that Go 1.24 sends.
    #[test]
    fn a_path_is_requested_as_upstream_requests_it_and_cannot_change_the_host() {
        for (path, target) in [
            ("", "/"),
            ("healthz", "/healthz"),
            ("/a/../b/./c//d", "/a/../b/./c//d"),
            ("//healthz", "/"),
            ("//a/b?c", "/b?c"),
            ("///a", "///a"),
            ("http://localhost:8080/healthz?x=1#f", "/healthz?x=1"),
            ("https://other", "/"),
            ("http:/a", "/a"),
            ("/a b", "/a%20b"),
            ("/a%20b%2fc", "/a%20b%2fc"),
            ("/a%2Fb c", "/a/b%20c"),
            ("/100%", "/100%25"),
            ("/100%?a=b", "/100%25%3Fa=b"),
            ("/a?b=c d&e=%zz|é", "/a?b=c d&e=%zz|é"),
            ("/a?", "/a?"),
            ("?a=b", "/?a=b"),
            ("/a#%zz", "/a%23%25zz"),
            ("/é", "/%C3%A9"),
            ("/a\\b", "/a%5Cb"),
            ("/{a}|^\"", "/%7Ba%7D%7C%5E%22"),
            ("/a[0]!'()*", "/a[0]!'()*"),
            ("/a[0] !", "/a%5B0%5D%20%21"),
            ("*", "/*"),
            ("@other/", "/@other/"),
            ("8080:/a", "/8080:/a"),
            (":a", "/:a"),
            ("//a b/c", "//a%20b/c"),
            ("//a:b/c", "//a:b/c"),
            ("/a\n", "/a%0A"),
            (" /a", "/%20/a"),
            ("/$(VAR);x=1", "/$(VAR);x=1"),
        ] {
            assert_eq!((of(path).host.as_str(), of(path).request_target().as_str()), ("10.0.0.1:80", target), "{path}");
        }
        assert_eq!(of("localhost:8080/healthz").host, "");
    }

    #[test]
    fn a_location_is_resolved_as_upstream_resolves_it() {
        for (location, resolved) in [
            ("d", "http://10.0.0.1:80/a/b/d"),
            ("../../../d/.", "http://10.0.0.1:80/d/"),
            ("/d//e/../f", "http://10.0.0.1:80/d//f"),
            ("?r", "http://10.0.0.1:80/a/b/c?r"),
            ("#f", "http://10.0.0.1:80/a/b/c?q#f"),
            ("d e?f g", "http://10.0.0.1:80/a/b/d%20e?f g"),
            ("//other", "http://other"),
            ("HTTPS://10.0.0.1/a/../b", "https://10.0.0.1/b"),
            ("mailto:x", "mailto:x"),
            ("..", "http://10.0.0.1:80/a/"),
            ("/..", "http://10.0.0.1:80/"),
        ] {
            assert_eq!(of("/a/b/c?q").resolve(Url::parse(location).unwrap()).to_string(), resolved, "{location}");
        }
        for invalid in ["/%zz", "http://a:b/", "http://a b/", ":x", "http://[::1/"] {
            assert!(Url::parse(invalid).is_err(), "{invalid}");
        }
    }
}

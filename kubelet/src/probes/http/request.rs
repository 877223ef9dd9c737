//! One GET request, with the headers that upstream's client sends, in its order.

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::core::v1::HTTPGetAction;

use super::url::{Url, is_one_of};
use super::{HttpError, Purpose};
use crate::probes::VERSION;

/// The client decides these itself, whatever the pod gives.
const FRAMING_HEADERS: [&str; 3] = ["Content-Length", "Transfer-Encoding", "Trailer"];

#[derive(Clone)]
pub(super) struct Request {
    pub(super) url: Url,
    pub(super) purpose: Purpose,
    /// The pod's own `Host` header.
    host: Option<String>,
    /// The other headers, with their names in canonical case.
    headers: Vec<(String, String)>,
    referer: Option<String>,
}

impl Request {
    pub(super) fn new(url: Url, action: &HTTPGetAction, purpose: Purpose) -> Self {
        let given = action.http_headers.iter().flatten().map(|it| (canonical(&it.name), it.value.clone()));
        let mut request = Self { url, purpose, host: None, headers: given.collect(), referer: None };
        request.host = request.get("Host").filter(|host| !host.is_empty()).map(str::to_owned);
        let agent = format!("kube-{}/{VERSION}", if purpose == Purpose::Probe { "probe" } else { "lifecycle" });
        for (name, default) in [("User-Agent", agent.as_str()), ("Accept", "*/*")] {
            match request.get(name) {
                None => request.headers.push((name.to_owned(), default.to_owned())),
                Some("") => request.remove(name),
                Some(_) => {}
            }
        }
        request
    }

    /// The first value of a header.
    fn get(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|header| header.0 == name).map(|header| header.1.as_str())
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| !value.is_empty())
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.headers.retain(|header| header.0 != name);
    }

    /// The request that follows a redirect. The pod's `Host` header goes only to a location with no scheme.
    pub(super) fn redirected(&self, location: Url) -> Self {
        let host = self.host.clone().filter(|host| location.scheme.is_empty() && *host != self.url.host);
        let url = self.url.resolve(location);
        let is_downgrade = self.url.scheme == "https" && url.scheme == "http";
        Self { url, host, referer: (!is_downgrade).then(|| self.url.to_string()), ..self.clone() }
    }

    /// The value of the `Host` header. As upstream, an invalid one is sent as empty.
    pub(super) fn authority(&self) -> String {
        let mut host = self.host.as_ref().unwrap_or(&self.url.host).clone();
        if !host.is_ascii() {
            let (name, port) = host.split_at(host.rfind(':').unwrap_or(host.len()));
            host = ::url::Host::parse(name).map(|punycode| format!("{punycode}{port}")).unwrap_or_default();
        }
        if host.bytes().all(|c| is_one_of(c, b"!$%&'()*+,-.:;=[]_~")) { host } else { String::new() }
    }

    /// Every header but `Host`.
    pub(super) fn headers(&self) -> Result<Vec<(String, String)>, HttpError> {
        let is_invalid = |value: &str| value.contains(|c: char| c.is_ascii_control() && c != '\t');
        if let Some((name, _)) = self.headers.iter().find(|(_, value)| is_invalid(value)) {
            return Err(HttpError::InvalidHeader(name.clone()));
        }
        let mut sorted = self.clone();
        let basic = self.url.credentials().map(|credentials| format!("Basic {}", BASE64_STANDARD.encode(credentials)));
        for (name, value) in [("Authorization", basic), ("Referer", self.referer.clone())] {
            if let Some(value) = value.filter(|_| !self.has(name)) {
                sorted.remove(name);
                sorted.headers.push((name.to_owned(), value));
            }
        }
        FRAMING_HEADERS.into_iter().chain(["Host", "User-Agent"]).for_each(|name| sorted.remove(name));
        sorted.headers.sort_by(|a, b| a.0.cmp(&b.0));

        let mut connection = self.get("Connection").unwrap_or_default().split([',', ' ', '\t']);
        let is_upgrade = |token: &str| token.eq_ignore_ascii_case("upgrade") && self.has("Upgrade");
        let has_own_connection = connection.any(|token| token.eq_ignore_ascii_case("close") || is_upgrade(token));
        let last = match self.purpose {
            Purpose::Probe => (!has_own_connection).then_some(("Connection", "close")),
            Purpose::Hook => {
                (!self.has("Accept-Encoding") && !self.has("Range")).then_some(("Accept-Encoding", "gzip"))
            }
        };
        let first = self.get("User-Agent").map(|agent| ("User-Agent", agent));
        let sorted = sorted.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let all = first.into_iter().chain(sorted).chain(last);
        Ok(all.map(|(name, value)| (name.to_owned(), value.trim_matches([' ', '\t']).to_owned())).collect())
    }

    /// The request in HTTP/1.1.
    pub(super) fn encode(&self) -> Result<String, HttpError> {
        let headers: String = self.headers()?.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        Ok(format!("GET {} HTTP/1.1\r\nHost: {}\r\n{headers}\r\n", self.url.request_target(), self.authority()))
    }
}

/// `x-api-KEY` becomes `X-Api-Key`.
fn canonical(name: &str) -> String {
    let mut starts_word = true;
    let recase = |c: char| match std::mem::replace(&mut starts_word, c == '-') {
        true => c.to_ascii_uppercase(),
        false => c.to_ascii_lowercase(),
    };
    name.chars().map(recase).collect()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::HTTPHeader;

    use super::*;

    fn request(path: &str, headers: &[(&str, &str)], purpose: Purpose) -> Request {
        let headers = headers.iter().map(|(name, value)| HTTPHeader { name: (*name).into(), value: (*value).into() });
        let action = HTTPGetAction { http_headers: Some(headers.collect()), ..HTTPGetAction::default() };
        Request::new(Url::of_handler("http", "pod:80", path).unwrap(), &action, purpose)
    }

    fn lines(request: &Request) -> String {
        request.encode().unwrap().trim_end().replace("\r\n", "|")
    }

    #[test]
    fn a_probe_and_a_hook_send_upstreams_default_headers() {
        let probe = "GET / HTTP/1.1|Host: pod:80|User-Agent: kube-probe/1.34|Accept: */*|Connection: close";
        assert_eq!(lines(&request("/", &[], Purpose::Probe)), probe);
        let hook = "GET / HTTP/1.1|Host: pod:80|User-Agent: kube-lifecycle/1.34|Accept: */*|Accept-Encoding: gzip";
        assert_eq!(lines(&request("/", &[], Purpose::Hook)), hook);
    }

    #[test]
    fn given_headers_replace_or_remove_the_defaults() {
        let given = [
            ("x-b", " 2 "),
            ("X-A", ""),
            ("X-B", "1"),
            ("user-agent", ""),
            ("Accept", ""),
            ("HOST", "site"),
            ("Content-Length", "9"),
            ("Connection", "keep-alive"),
        ];
        let expected = "GET / HTTP/1.1|Host: site|Authorization: Basic dTpw|Connection: keep-alive|X-A: |X-B: 2|X-B: 1|\
                        Connection: close";
        assert_eq!(lines(&request("//u:p@other/", &given, Purpose::Probe)), expected);
        assert_eq!(request("/", &[("Host", "http://site/")], Purpose::Probe).authority(), "");
        assert!(request("/", &[("X", "a\r\nY: b")], Purpose::Probe).encode().is_err());
    }

    #[test]
    fn a_redirect_has_a_referer_and_keeps_the_host_header_only_if_it_is_relative() {
        let first = request("/a", &[("Host", "site")], Purpose::Probe);
        let follow = |location| first.redirected(Url::parse(location).unwrap());
        assert_eq!([follow("b").authority(), follow("http://pod:81/b").authority()], ["site", "pod:81"]);
        assert!(lines(&follow("b")).contains("|Referer: http://pod:80/a|"));
    }
}

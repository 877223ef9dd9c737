//! The API server, with no more rights than the scheduler's.

use std::fs;
use std::path::Path;

use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::core::v1;
use kube::api::{ListParams, PostParams};
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::{Connection, Rate, kubeconfig};
use mesolet_scheduler::{FRAMEWORK_ID, missing_permissions};

use super::skew;
use crate::doctor::ClusterCheck;
use crate::doctor::observed::{CollectError, Flags, ObservedKubernetes, ObservedNode};

pub(super) async fn collect(options: &ClusterCheck, path: &Path) -> Result<ObservedKubernetes, CollectError> {
    let config = kubeconfig::load(path).await.map_err(CollectError::other)?;
    let (url, client) = (config.cluster_url.clone(), Connection::new(config)?.client(Rate::UNLIMITED));
    let version = client.apiserver_version().await?.git_version;
    let missing_permissions =
        missing_permissions(&client, &options.namespace, &options.framework_name, options.network_features).await;
    let review = Api::all(client.clone()).create(&PostParams::default(), &SelfSubjectReview::default()).await;
    let nodes = Api::<v1::Node>::all(client.clone()).list(&ListParams::default()).await;
    let node = |node: v1::Node| {
        let made_by_mesolet = node.annotations().contains_key(FRAMEWORK_ID);
        let pod_cidr = node.spec.as_ref().and_then(|spec| spec.pod_cidr.as_ref()?.parse().ok());
        (node.name_any(), ObservedNode { made_by_mesolet, pod_cidr })
    };
    Ok(ObservedKubernetes {
        url: url.to_string().trim_end_matches('/').to_owned(),
        version,
        user: review.ok().and_then(|review: SelfSubjectReview| review.status?.user_info?.username),
        skew: skew(date(&client)).await.ok().flatten(),
        missing_permissions: missing_permissions.map_err(CollectError::from),
        nodes: nodes.map(|nodes| nodes.into_iter().map(node).collect()).map_err(CollectError::from),
        api_server_flags: static_pod_flags(&client, "kube-apiserver").await.or_else(|| local_api_server_flags(&url)),
        controller_flags: static_pod_flags(&client, "kube-controller-manager").await,
    })
}

async fn date(client: &Client) -> kube::Result<Option<String>> {
    let request = http::Request::get("/version").body(Vec::new().into()).map_err(kube::Error::HttpError)?;
    let response = client.send(request).await?;
    Ok(response.headers().get(http::header::DATE).and_then(|date| date.to_str().ok()).map(str::to_owned))
}

/// No API tells a control plane's flags, but kubeadm runs it as pods with these labels.
async fn static_pod_flags(client: &Client, component: &str) -> Option<Flags> {
    let selector = ListParams::default().labels(&format!("tier=control-plane,component={component}"));
    let pod = Api::<v1::Pod>::namespaced(client.clone(), "kube-system").list(&selector).await.ok()?.items.pop()?;
    let container = pod.spec?.containers.into_iter().next()?;
    Some(parse_flags(container.command.iter().chain(&container.args).flatten().map(String::as_str)))
}

/// The flags of the process on this machine that serves `url`.
fn local_api_server_flags(url: &http::Uri) -> Option<Flags> {
    let (host, port) = (url.host()?, url.port_u16().unwrap_or(443).to_string());
    let network = |process: &Path| fs::read_link(process.join("ns/net")).ok();
    let mut found = Vec::from_iter(fs::read_dir("/proc").ok()?.flatten().filter_map(|process| {
        let line = fs::read_to_string(process.path().join("cmdline")).ok()?;
        let flags =
            Path::new(line.split('\0').next()?).ends_with("kube-apiserver").then(|| parse_flags(line.split('\0')))?;
        let named = ["advertise-address", "bind-address"].iter().any(|it| flags.get(*it).is_some_and(|it| it == host));
        let same_netns = network(&process.path()).is_some_and(|it| Some(it) == network(Path::new("/proc/self")));
        let serves = (named || same_netns && ["127.0.0.1", "localhost"].contains(&host))
            && flags.get("secure-port").map_or("6443", String::as_str) == port;
        serves.then_some((same_netns, flags))
    }));
    // Other network namespaces may use the same address.
    found.sort_by_key(|(same_netns, _)| *same_netns);
    found.pop().map(|(_, flags)| flags)
}

fn parse_flags<'a>(args: impl Iterator<Item = &'a str>) -> Flags {
    let (mut args, mut flags) = (args.peekable(), Flags::new());
    while let Some(arg) = args.next() {
        let Some(flag) = arg.strip_prefix("--") else { continue };
        let separate_value =
            || (flag, args.next_if(|next| !next.is_empty() && !next.starts_with('-')).unwrap_or("true"));
        let (name, value) = flag.split_once('=').unwrap_or_else(separate_value);
        flags.insert(name.to_owned(), value.to_owned());
    }
    flags
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_flag_has_its_value_in_any_spelling() {
        let flags = super::parse_flags("program --a=1 --b 2 --c --d=x=y --e ".split(' '));
        assert_eq!(format!("{flags:?}"), r#"{"a": "1", "b": "2", "c": "true", "d": "x=y", "e": "true"}"#);
    }
}

//! The API server, with no more rights than the scheduler's.

use std::fs;
use std::path::Path;

use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::core::v1;
use kube::api::{ListParams, PostParams};
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::{Connection, Rate, explain, kubeconfig};
use mesolet_scheduler::{FRAMEWORK_ID, lacking_permissions};

use super::skew;
use crate::SchedulerPlan;
use crate::facts::{Flags, Kubernetes, Node};

pub(super) async fn connect(path: &Path) -> Result<(Client, http::Uri), String> {
    let config = kubeconfig::load(path).await.map_err(|error| error.to_string())?;
    let url = config.cluster_url.clone();
    Ok((Connection::new(config).map_err(|error| explain(&error))?.client(Rate::UNLIMITED), url))
}

pub(super) async fn gather(plan: &SchedulerPlan, path: &Path) -> Result<Kubernetes, String> {
    let (client, url) = connect(path).await?;
    let version = client.apiserver_version().await.map_err(|error| explain(&error))?.git_version;
    let lacking = lacking_permissions(&client, &plan.namespace, &plan.framework_name, plan.proxy_rights).await;
    let review = Api::all(client.clone()).create(&PostParams::default(), &SelfSubjectReview::default()).await;
    let nodes = Api::<v1::Node>::all(client.clone()).list(&ListParams::default()).await;
    let node = |node: v1::Node| {
        let made_by_mesolet = node.annotations().contains_key(FRAMEWORK_ID);
        let pod_cidr = node.spec.as_ref().and_then(|spec| spec.pod_cidr.as_ref()?.parse().ok());
        (node.name_any(), Node { made_by_mesolet, pod_cidr })
    };
    Ok(Kubernetes {
        url: url.to_string().trim_end_matches('/').to_owned(),
        version,
        user: review.ok().and_then(|review: SelfSubjectReview| review.status?.user_info?.username),
        skew: skew(date(&client)).await.ok().flatten(),
        lacking: lacking.map_err(|error| explain(&error)),
        nodes: nodes.map(|nodes| nodes.into_iter().map(node).collect()).map_err(|error| explain(&error)),
        api_server_flags: static_pod_flags(&client, "kube-apiserver").await.or_else(|| api_server_here(&url)),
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
    Some(flags(container.command.iter().chain(&container.args).flatten().map(String::as_str)))
}

/// The process on this machine that serves `url`.
fn api_server_here(url: &http::Uri) -> Option<Flags> {
    let (host, port) = (url.host()?, url.port_u16().unwrap_or(443).to_string());
    let network = |process: &Path| fs::read_link(process.join("ns/net")).ok();
    let mut found = Vec::from_iter(fs::read_dir("/proc").ok()?.flatten().filter_map(|process| {
        let line = fs::read_to_string(process.path().join("cmdline")).ok()?;
        let flags = Path::new(line.split('\0').next()?).ends_with("kube-apiserver").then(|| flags(line.split('\0')))?;
        let named = ["advertise-address", "bind-address"].iter().any(|it| flags.get(*it).is_some_and(|it| it == host));
        let beside = network(&process.path()).is_some_and(|it| Some(it) == network(Path::new("/proc/self")));
        let serves = (named || beside && ["127.0.0.1", "localhost"].contains(&host))
            && flags.get("secure-port").map_or("6443", String::as_str) == port;
        serves.then_some((beside, flags))
    }));
    // Other network namespaces may use the same address.
    found.sort_by_key(|(beside, _)| *beside);
    found.pop().map(|(_, flags)| flags)
}

fn flags<'a>(words: impl Iterator<Item = &'a str>) -> Flags {
    let (mut words, mut flags) = (words.peekable(), Flags::new());
    while let Some(word) = words.next() {
        let Some(flag) = word.strip_prefix("--") else { continue };
        let apart = || (flag, words.next_if(|next| !next.is_empty() && !next.starts_with('-')).unwrap_or("true"));
        let (name, value) = flag.split_once('=').unwrap_or_else(apart);
        flags.insert(name.to_owned(), value.to_owned());
    }
    flags
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_flag_has_its_value_in_any_spelling() {
        let flags = super::flags("program --a=1 --b 2 --c --d=x=y --e ".split(' '));
        assert_eq!(format!("{flags:?}"), r#"{"a": "1", "b": "2", "c": "true", "d": "x=y", "e": "true"}"#);
    }
}

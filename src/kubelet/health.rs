//! The loopback port: whether the kubelet is up, and a read-only view of its pods.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use anyhow::Context;
use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::middleware::map_request;
use axum::routing::get;
use axum::serve::IncomingStream;
use axum::{Json, Router};
use mesolet_daemon::LocalUsers;
use mesolet_kubelet::{Kubelet, PodEvent, PodReport};
use mesolet_pod::PodExt;
use serde_json::{Value, json};
use tokio::net::TcpListener;

pub(super) async fn bind(port: u16) -> anyhow::Result<TcpListener> {
    let failed = || format!("cannot listen on 127.0.0.1:{port} (choose another --healthz-port, or 0)");
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.with_context(failed)
}

pub(super) async fn serve(listener: TcpListener, kubelet: Arc<Kubelet>) -> io::Result<()> {
    let views = Router::new().route("/pods", get(pods)).route("/events", get(events));
    let routes = views.route_layer(map_request(local_only)).route("/healthz", get("ok")).with_state(kubelet);
    axum::serve(listener, routes.into_make_service_with_connect_info::<Client>()).await
}

#[derive(Clone)]
struct Client {
    is_own_user: bool,
}

impl Connected<IncomingStream<'_, TcpListener>> for Client {
    fn connect_info(stream: IncomingStream<'_, TcpListener>) -> Self {
        Self { is_own_user: LocalUsers::default().opened_outside_containers(stream.io()) }
    }
}

/// A web page can reach a loopback port by pointing a name of its own at it.
async fn local_only(client: ConnectInfo<Client>, request: Request) -> Result<Request, (StatusCode, &'static str)> {
    if !client.is_own_user {
        return Err((StatusCode::FORBIDDEN, "only root may read the pods and their events\n"));
    }
    let is_local = |host: &str| host == "localhost" || host.parse::<IpAddr>().is_ok();
    match request.headers().get(header::HOST).map(|host| Authority::try_from(host.as_bytes())) {
        None => Ok(request),
        Some(Ok(authority)) if is_local(authority.host().trim_matches(['[', ']'])) => Ok(request),
        Some(_) => Err((StatusCode::FORBIDDEN, "address this port as 127.0.0.1 or localhost\n")),
    }
}

async fn pods(State(kubelet): State<Arc<Kubelet>>) -> Json<Value> {
    let mut reports = kubelet.pods();
    reports.sort_by_cached_key(|report| report.pod.full_name());
    let items: Vec<_> = reports.iter().map(|report| pod(report)).collect();
    Json(json!({"apiVersion": "v1", "kind": "PodList", "metadata": {}, "items": items}))
}

fn pod(report: &PodReport) -> Value {
    let mut pod = json!(report.pod);
    conceal(&mut pod);
    pod["status"] = json!(report.status);
    if let Some(removal) = &report.removal {
        let grace = removal.grace.unwrap_or(report.pod.grace_period());
        pod["metadata"]["deletionGracePeriodSeconds"] = grace.as_secs().into();
    }
    pod
}

/// A pod with `hostNetwork` that runs as root can read this port. The values of variables and of probes' headers are
/// often credentials, and `kubectl apply` keeps a copy of them in an annotation.
fn conceal(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(conceal),
        Value::Object(fields) => {
            fields.remove("kubectl.kubernetes.io/last-applied-configuration");
            for (name, field) in fields {
                match field {
                    Value::Array(pairs) if name == "env" || name == "httpHeaders" => {
                        pairs.iter_mut().filter_map(Value::as_object_mut).for_each(|pair| _ = pair.remove("value"));
                    }
                    _ => conceal(field),
                }
            }
        }
        _ => {}
    }
}

async fn events(State(kubelet): State<Arc<Kubelet>>) -> Json<Value> {
    let items: Vec<_> = kubelet.recent_events().iter().map(|each| event(each)).collect();
    Json(json!({"apiVersion": "v1", "kind": "EventList", "metadata": {}, "items": items}))
}

fn event(event: &PodEvent) -> Value {
    let (namespace, name) = (&event.pod.namespace, &event.pod.name);
    json!({
        "metadata": {"namespace": namespace, "name": format!("{name}.{:x}", event.time.as_nanosecond())},
        "involvedObject": {"kind": "Pod", "namespace": namespace, "name": name, "uid": event.uid, "fieldPath": event.field_path},
        "type": format!("{:?}", event.severity),
        "reason": event.reason,
        "message": event.message,
        "lastTimestamp": format!("{:.0}", event.time),
    })
}

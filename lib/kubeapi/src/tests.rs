//! Clients against an API server whose every answer the test gives.

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::EvictParams;
use kube::{Api, Config};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::{
    Connection, Rate, Watched, explain, is_credential_failure, pods, resource_version_number, status_code, watch,
};

async fn connect() -> (TcpListener, Connection) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, Connection::new(Config::new(url.parse().unwrap())).unwrap())
}

/// Answers the next request, and returns its first line. The body goes on for as long as the socket is kept.
async fn answer(listener: &TcpListener, status: &str, body: &str) -> (String, TcpStream) {
    let (mut socket, mut head) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
    while !head.ends_with("\r\n\r\n") {
        socket.read_line(&mut head).await.unwrap();
    }
    let response = format!("HTTP/1.1 {status}\r\nConnection: close\r\nRetry-After: 0\r\n\r\n{body}");
    socket.write_all(response.as_bytes()).await.unwrap();
    (head.lines().next().unwrap().to_owned(), socket.into_inner())
}

async fn answer_list(listener: &TcpListener, version: &str) {
    let metadata = json!({"resourceVersion": version});
    let list = json!({"metadata": metadata, "items": [{"metadata": metadata}]});
    let (request, _) = answer(listener, "200 OK", &list.to_string()).await;
    assert!(!request.contains("watch=true") && !request.contains("resourceVersion"), "{request}");
}

#[tokio::test]
async fn a_watch_that_fails_or_is_told_to_relist_lists_again_and_delivers_older_versions() {
    let (listener, connection) = connect().await;
    let server = async {
        answer_list(&listener, "90").await;
        answer(&listener, "500 Internal Server Error", "").await;
        answer_list(&listener, "50").await;
        let _silent = answer(&listener, "200 OK", "").await;
        connection.relist();
        answer_list(&listener, "10").await;
    };
    let lists =
        watch(Api::<Pod>::all(connection.client(Rate::UNLIMITED)), "").filter_map(async |watched| match watched {
            Watched::Listed(pods) => resource_version_number(&pods[0]),
            _ => None,
        });
    assert_eq!(tokio::join!(server, lists.take(3).collect::<Vec<_>>()).1, [90, 50, 10]);
}

#[tokio::test]
async fn a_429_is_the_answer_to_an_eviction_and_any_other_call_is_repeated() {
    let (listener, connection) = connect().await;
    let pods = Api::<Pod>::namespaced(connection.client(Rate::UNLIMITED), "n");
    let server = async {
        let refusal = json!({"kind": "Status", "status": "Failure", "code": 429}).to_string();
        for method in ["POST", "GET"] {
            let (request, _) = answer(&listener, "429 Too Many Requests", &refusal).await;
            assert!(request.starts_with(method), "{request}");
        }
        answer(&listener, "200 OK", r#"{"metadata": {}}"#).await;
    };
    let client = async {
        assert_eq!(status_code(&pods.evict("p", &EvictParams::default()).await.unwrap_err()), Some(429));
        pods.get("p").await.unwrap();
    };
    tokio::join!(server, client);
}

#[tokio::test]
async fn a_401_is_a_credential_failure_and_a_403_is_not() {
    let (listener, connection) = connect().await;
    let api = Api::<Pod>::namespaced(connection.client(Rate::UNLIMITED), "n");
    let error = tokio::join!(api.get("p"), answer(&listener, "401 Unauthorized", "")).0.unwrap_err();
    assert!(is_credential_failure(&error));
    assert!(explain(&error).starts_with("GET /api/v1/namespaces/n/pods/p: the API server at"), "{error}");
    let forbidden = async { drop(answer(&listener, "403 Forbidden", "").await) };
    assert!(!is_credential_failure(&tokio::join!(api.get("p"), forbidden).0.unwrap_err()));
}

#[tokio::test]
async fn a_status_patch_that_meets_another_uid_finds_the_pod_gone() {
    let (listener, connection) = connect().await;
    let (client, uid) = (connection.client(Rate::UNLIMITED), mesolet_pod::PodUid::new("u").unwrap());
    let name = mesolet_pod::NamespacedName { namespace: "n".into(), name: "p".into() };
    for (field, is_gone) in [("metadata.uid", true), ("status.phase", false)] {
        let details = json!({"causes": [{"reason": "FieldValueInvalid", "message": "Invalid value", "field": field}]});
        let refusal = json!({"kind": "Status", "status": "Failure", "code": 422, "details": details}).to_string();
        let server = async { drop(answer(&listener, "422 Unprocessable Entity", &refusal).await) };
        let result = tokio::join!(pods::patch_status(&client, &name, &uid, json!({})), server).0;
        assert_eq!(matches!(result, Ok(None)), is_gone);
    }
}

#[tokio::test]
async fn an_observer_sees_each_call_with_its_status() {
    let ((listener, connection), (sender, seen)) = (connect().await, std::sync::mpsc::channel());
    connection.observe(move |call| sender.send((format!("{} {}", call.method, call.host), call.status)).unwrap());
    let (pods, host) = (Api::<Pod>::default_namespaced(connection.client(Rate::UNLIMITED)), listener.local_addr());
    for status in ["404 Not Found", "401 Unauthorized"] {
        tokio::join!(async { drop(answer(&listener, status, "").await) }, pods.get("p")).1.unwrap_err();
    }
    drop(listener);
    pods.get("p").await.unwrap_err();
    let (call, statuses) = (format!("GET {}", host.unwrap()), [Some(404), Some(401), None]);
    let seen = seen.try_iter().map(|(call, status)| (call, status.map(|status| status.as_u16())));
    assert_eq!(Vec::from_iter(seen), statuses.map(|status| (call.clone(), status)));
}

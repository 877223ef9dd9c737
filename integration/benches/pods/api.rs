//! Creates and deletes pods, and times them by a watch.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use futures::StreamExt;
use jiff::Timestamp;
use mesolet_daemon::{http, tls};
use mesolet_integration::ControlPlane;
use reqwest::{Client, RequestBuilder, Response};
use serde_json::Value;
use tokio::runtime::Runtime;

const TIMEOUT: Duration = Duration::from_secs(900);
const REQUESTS_AT_ONCE: usize = 16;

pub(crate) struct Api {
    runtime: Runtime,
    client: Client,
    pods: String,
    nodes: String,
    events: String,
}

/// A condition on a watch event.
pub(crate) type Goal = fn(&Value) -> bool;

pub(crate) fn ready(event: &Value) -> bool {
    let mut conditions = event["object"]["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| it["type"] == "Ready" && it["status"] == "True")
}

pub(crate) fn bound(event: &Value) -> bool {
    event["object"]["spec"]["nodeName"].is_string()
}

pub(crate) fn succeeded(event: &Value) -> bool {
    event["object"]["status"]["phase"] == "Succeeded"
}

fn gone(event: &Value) -> bool {
    event["type"] == "DELETED"
}

async fn send(request: RequestBuilder) -> Response {
    let response = request.send().await.unwrap();
    assert!(response.status().is_success(), "{}", response.text().await.unwrap());
    response
}

impl Api {
    pub(crate) fn new(plane: &ControlPlane) -> Self {
        let (cert, key) = plane.certificate_for("bench", Some("system:masters"), &[]);
        let tls = tls::Files { ca: Some(plane.ca_file()), cert: Some(cert), key: Some(key) }.client_config().unwrap();
        let paths = ["namespaces/default/pods", "nodes", "namespaces/default/events"];
        let [pods, nodes, events] = paths.map(|path| format!("{}/api/v1/{path}", plane.url()));
        Self { runtime: Runtime::new().unwrap(), client: http::client_with(tls).build().unwrap(), pods, nodes, events }
    }

    /// Returns the time until all are Ready.
    pub(crate) fn create(&self, pods: &[Value]) -> Duration {
        self.create_until(pods, ready)
    }

    pub(crate) fn create_until(&self, pods: &[Value], goal: Goal) -> Duration {
        let requests = pods.iter().map(|pod| self.client.post(&self.pods).json(pod));
        self.time(pods.len(), goal, Self::send_all(requests))
    }

    /// Returns when the pod was requested, and how long it took to be Ready.
    pub(crate) fn create_one(&self, pod: &Value) -> (Timestamp, Duration) {
        self.time_from(1, ready, Self::send_all([self.client.post(&self.pods).json(pod)].into_iter()))
    }

    pub(crate) fn add_nodes(&self, nodes: &[Value]) {
        self.runtime.block_on(Self::send_all(nodes.iter().map(|node| self.client.post(&self.nodes).json(node))));
    }

    /// Deletes every pod with no grace period.
    pub(crate) fn remove_all(&self) {
        let request = self.client.delete(format!("{}?gracePeriodSeconds=0", self.pods));
        self.runtime.block_on(Self::send_all([request].into_iter()));
    }

    pub(crate) fn messages(&self, pod: &str, reason: &str) -> Vec<String> {
        let request =
            self.client.get(format!("{}?fieldSelector=involvedObject.name={pod},reason={reason}", self.events));
        let list: Value = self.runtime.block_on(async { send(request).await.json().await.unwrap() });
        list["items"].as_array().unwrap().iter().map(|event| event["message"].as_str().unwrap().to_owned()).collect()
    }

    /// Returns the time until all are gone.
    pub(crate) fn delete(&self, pods: &[Value]) -> Duration {
        let url = |pod: &Value| format!("{}/{}", self.pods, pod["metadata"]["name"].as_str().unwrap());
        self.time(pods.len(), gone, Self::send_all(pods.iter().map(|pod| self.client.delete(url(pod)))))
    }

    async fn send_all(requests: impl Iterator<Item = RequestBuilder>) {
        let send = async |request| _ = send(request).await.bytes().await.unwrap();
        futures::stream::iter(requests).for_each_concurrent(REQUESTS_AT_ONCE, send).await;
    }

    /// The time from the start of `cause` until `count` pods have been seen to reach the goal.
    pub(crate) fn time(&self, count: usize, goal: Goal, cause: impl Future<Output = ()>) -> Duration {
        self.time_from(count, goal, cause).1
    }

    /// As [`Self::time`], with the time of the start.
    fn time_from(&self, count: usize, goal: Goal, cause: impl Future<Output = ()>) -> (Timestamp, Duration) {
        let timed = async {
            let list: Value = send(self.client.get(&self.pods)).await.json().await.unwrap();
            let version = list["metadata"]["resourceVersion"].as_str().unwrap();
            let watch = self.watch(version).await;
            let (began, start) = (Timestamp::now(), Instant::now());
            (began, tokio::join!(cause, self.reached(watch, version.to_owned(), count, goal)).1 - start)
        };
        self.runtime
            .block_on(async { tokio::time::timeout(TIMEOUT, timed).await })
            .expect("the pods did not reach their goal in time")
    }

    async fn watch(&self, version: &str) -> Response {
        send(self.client.get(format!("{}?watch=1&resourceVersion={version}", self.pods))).await
    }

    async fn reached(&self, mut watch: Response, mut version: String, count: usize, goal: Goal) -> Instant {
        let (mut unread, mut reached) = (Vec::new(), BTreeSet::new());
        loop {
            // The API server ends a watch that falls behind.
            let Some(chunk) = watch.chunk().await.unwrap() else {
                (watch, unread) = (self.watch(&version).await, Vec::new());
                continue;
            };
            unread.extend(chunk);
            let arrived = Instant::now();
            while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
                let event: Value = serde_json::from_slice(unread.drain(..=end).as_slice()).unwrap();
                assert!(
                    goal(&event) || event["object"]["status"]["phase"] != "Failed" || is_deleted(&event),
                    "{event}"
                );
                version =
                    event["object"]["metadata"]["resourceVersion"].as_str().expect("an event of a pod").to_owned();
                if goal(&event) {
                    reached.insert(event["object"]["metadata"]["name"].to_string());
                }
            }
            if reached.len() >= count {
                return arrived;
            }
        }
    }
}

fn is_deleted(event: &Value) -> bool {
    event["object"]["metadata"]["deletionTimestamp"].is_string()
}
